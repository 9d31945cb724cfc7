"""`rlhf compare`: check the variants, run shared stages, tune learning rates, run the grid, and report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rlhf.errors import RunFailed, UserError
from rlhf.experiments.curves import Log
from rlhf.experiments.jobs import plan_slots, run_all
from rlhf.experiments.results import Comparison, ComparisonFolder, Entry, mean_over_run
from rlhf.experiments.variants import MAX_SEEDS, CompareOptions, folder_name, plan_variants
from rlhf.parallel.process_group import launched_processes
from rlhf.pipeline import prepare
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.overrides import varying_keys
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stages import plan_stages
from rlhf.recipe.validation import checked
from rlhf.reports.comparison import difference_table
from rlhf.reports.tables import print_table
from rlhf.runs.folder import Run
from rlhf.runs.identity import run_identity
from rlhf.terminal import note, silenced

LR_FACTORS = (1 / 3, 1, 3)


def compare(
    recipe: Source, overrides: Mapping[str, Any] | None = None, dry_run: bool = False, **keys: Any
) -> ComparisonFolder:
    """Run a grid, and report on it. `keys` are the command's options, or else more of the recipe's keys."""
    given = {key: keys.pop(key) for key in list(keys) if key in CompareOptions.model_fields}
    options = checked(CompareOptions, given, "", "The options are not valid.")
    changes = {**(overrides or {}), **keys}
    if options.tune_lr and "optimizer.lr" in options.sweep:
        raise UserError("--tune_lr would replace the swept learning rates. Give one of the two.")
    if launched_processes() > 1:
        raise UserError("A comparison starts its own processes. For several in each run, add --processes=N.")
    output = str(load_recipe(recipe, changes).output) + ("" if changes.get("output") else "-compare")
    variants = plan_variants(recipe, changes, options.algorithms, options.sweep)
    folder = ComparisonFolder(Path(output))
    folder.refuse_other_contents()
    grid = Grid(variants, options, folder)
    grid.describe()
    note(f"{len(variants)} variants × {options.seeds} seeds, in {folder.path}")
    if not dry_run:
        with Run(folder.path).locked():
            grid.run()
    return folder


class Grid:
    """Runs each variant at each seed, after their shared stages and any learning-rate search."""

    def __init__(
        self, variants: dict[str, Recipe], options: CompareOptions, folder: ComparisonFolder
    ) -> None:
        """It checks each variant's data and code."""
        self._written, self.options, self.folder = variants, options, folder
        self._first = next(iter(variants.values()))
        self._stages: dict[str, Recipe] = {}
        self.variants: dict[str, Recipe] = {}
        """Each one's last stage, with the paths of its earlier stages' models."""
        for label, variant in variants.items():
            home = (
                folder.path
                if variant.stages == self._first.stages
                else folder.path / "runs" / folder_name(label)
            )
            *stages, self.variants[label] = plan_stages(variant.model_copy(update={"output": str(home)}))
            self._stages |= {str(stage.output): stage for stage in stages}
        made = {str(Run(Path(output)).model): stage for output, stage in self._stages.items()}
        first, *others = self.variants.values()
        for recipe in [*self._stages.values(), first]:
            prepare(recipe, made)
        with silenced():
            for recipe in others:
                prepare(recipe, made)
        self._extras: dict[str, Any] = {}

    def differences(self) -> dict[str, dict[str, Any]]:
        return varying_keys(
            {label: variant.model_dump(mode="json") for label, variant in self._written.items()}
        )

    def describe(self) -> None:
        heading, *rows = difference_table(self.differences())
        print_table(heading, rows)

    def run(self) -> None:
        from rlhf.experiments.baselines import measure_baselines, plan_baselines  # It loads torch.

        self.folder.claim()
        for output, stage in self._stages.items():
            if error := self._run({f"the stage {Path(output).name}": stage}).get(output):
                raise RunFailed(f"The stage {output} failed. {error}")
        if self.options.tune_lr:
            self._tune()
        seeds = range(self._first.seed, self._first.seed + self.options.seeds)
        # Seed by seed, so that a grid which is stopped has as much of each variant.
        runs = {
            (label, seed): self._job(variant, seed, "runs", folder_name(label))
            for seed in seeds
            for label, variant in self.variants.items()
        }
        errors = self._run({f"{label}, seed {seed}": recipe for (label, seed), recipe in runs.items()})
        entries = [
            Entry(label, seed, _folder(runs[label, seed]), errors.get(str(runs[label, seed].output)))
            for label in self.variants
            for seed in seeds
        ]
        comparison = Comparison(
            entries, self._first.task, self.differences(), self.options.threshold, self._extras
        )
        finished = [variant for label, variant in self.variants.items() if comparison.logs[label]]
        baselines = plan_baselines(finished, self.options)
        if baselines:
            self.folder.publish(comparison)  # They take a while, and may be interrupted.
        comparison.extras |= measure_baselines(baselines, self.folder)
        self.folder.publish(comparison)

    def _job(self, variant: Recipe, seed: int, *folders: str) -> Recipe:
        output = self.folder.path.joinpath(*folders, f"seed-{seed}")
        return variant.model_copy(update={"seed": seed % 2**32, "output": str(output)})

    def _run(self, recipes: Mapping[str, Recipe]) -> dict[str, str]:
        """Runs the named recipes that are not finished. Returns each failure's cause, by its output."""
        names = {str(recipe.output): name for name, recipe in recipes.items()}
        waiting = [recipe for recipe in recipes.values() if not _is_done(recipe)]
        if not waiting:
            return {}
        kinds = list({Path(str(recipe.output)).parent: recipe for recipe in waiting}.values())
        slots = plan_slots(kinds, len(waiting), self.options.jobs)
        note(f"Runs to do: {len(waiting):,} of {len(recipes):,}, {len(slots)} at a time.")
        errors = {}
        for count, (recipe, error) in enumerate(run_all(waiting, slots), start=1):
            outcome = f"failed. {error}" if error else "finished"
            note(f"{count:,}/{len(waiting):,}  {names[str(recipe.output)]}: {outcome}")
            if error:
                errors[str(recipe.output)] = error
        return errors

    def _tune(self) -> None:
        given = [] if isinstance(self.options.tune_lr, bool) else self.options.tune_lr
        seeds = [self._first.seed + MAX_SEEDS + index for index in range(self.options.tune_seeds)]
        trials = {
            label: {
                lr: [
                    self._job(at_rate(variant, lr), seed, "tuning", folder_name(label), f"lr-{lr:g}")
                    for seed in seeds
                ]
                for lr in rates_to_try(variant, given)
            }
            for label, variant in self.variants.items()
        }
        self._run(
            {
                f"{label} at lr {lr:g}, seed {recipe.seed}": recipe
                for label, by_rate in trials.items()
                for lr, recipes in by_rate.items()
                for recipe in recipes
            }
        )
        for label, by_rate in trials.items():
            if picked := pick_rate({lr: list(map(_folder, recipes)) for lr, recipes in by_rate.items()}):
                self._extras.setdefault("tuning", {})[label] = picked
                self.variants[label], self._written[label] = (
                    at_rate(variants[label], picked["lr"]) for variants in (self.variants, self._written)
                )
                note(f"{label} gets a learning rate of {picked['lr']:g}.")


def _is_done(recipe: Recipe) -> bool:
    return (run := _folder(recipe)).is_done(run_identity(run.with_stored_defaults(recipe)))


def _folder(recipe: Recipe) -> Run:
    return Run(Path(str(recipe.output)))


def rates_to_try(recipe: Recipe, given: Sequence[float]) -> list[float]:
    lr = vars(recipe)["optimizer"].lr
    return sorted(set(given or (float(f"{lr * factor:.3g}") for factor in LR_FACTORS)))


def at_rate(recipe: Recipe, lr: float) -> Recipe:
    return load_recipe(recipe, {"optimizer.lr": lr})


def pick_rate(trials: Mapping[float, Sequence[Run]]) -> dict[str, Any] | None:
    """The rate with the best mean score. One with a failed run cannot win, so there may be none."""
    by_rate = {lr: [_score(run) for run in runs] for lr, runs in trials.items()}
    scores = {lr: fmean(score or 0 for score in runs) for lr, runs in by_rate.items() if None not in runs}
    if not scores:
        return None
    best = max(scores, key=scores.__getitem__)
    return {
        "lr": best,
        "at_edge": len(trials) > 1 and best in (min(trials), max(trials)),
        "trials": [{"lr": lr, "score": scores.get(lr)} for lr in trials],
    }


def _score(run: Run) -> float | None:
    """For a policy, the reward minus the KL penalty, or else the highest rate would always win."""
    if not run.finished:
        return None
    log, after = Log(run), run.summary["eval"]["after"]
    if log.task == "control":
        return mean_over_run(log)
    if log.task == "policy" and after["reward"] is not None:
        return after["reward"] - log.identity["reference_kl"]["coefficient"] * (after["reference_kl"] or 0)
    return after.get(log.score)
