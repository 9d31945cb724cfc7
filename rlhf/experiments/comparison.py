"""`rlhf compare`: check the variants, run shared stages, tune learning rates, run the grid, and report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rlhf.errors import RunFailed, UserError
from rlhf.experiments.baselines import measure_baselines
from rlhf.experiments.curves import Log
from rlhf.experiments.folder import ComparisonFolder
from rlhf.experiments.jobs import holds_objects, plan_slots, run_all
from rlhf.experiments.results import Comparison, Entry, mean_over_run
from rlhf.experiments.variants import MOST_SEEDS, CompareOptions, folder_name, plan_arms
from rlhf.parallel.process_group import launched_processes
from rlhf.pipeline import prepare
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.overrides import varying_keys
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stages import plan_stages
from rlhf.recipe.validation import checked
from rlhf.reports.comparison_tables import difference_table
from rlhf.reports.tables import print_table
from rlhf.runs.folder import Run
from rlhf.runs.identity import run_identity
from rlhf.terminal import note, silenced

if TYPE_CHECKING:
    from rlhf.experiments.folder import ComparisonFolder


FACTORS = (1 / 3, 1, 3)


def compare(
    recipe: Source, overrides: Mapping[str, Any] | None = None, dry_run: bool = False, **keys: Any
) -> "ComparisonFolder":
    """Run a grid, and report on it. `keys` are the command's options, or else more of the recipe's keys."""
    given = {key: keys.pop(key) for key in list(keys) if key in CompareOptions.model_fields}
    options, changes = (
        checked(CompareOptions, given, "", "The options are not valid."),
        {**(overrides or {}), **keys},
    )
    if options.tune_lr and "optimizer.lr" in options.sweep:
        raise UserError("--tune_lr would replace the swept learning rates. Give one of the two.")
    if launched_processes() > 1:
        raise UserError("A comparison starts its own processes. For several in each run, add --processes=N.")
    output = str(load_recipe(recipe, changes).output) + ("" if changes.get("output") else "-compare")
    arms = plan_arms(recipe, changes, options.algorithms, options.sweep)

    from rlhf.experiments.folder import ComparisonFolder

    folder = ComparisonFolder(Path(output))
    folder.refuse_other_contents()
    grid = Grid(arms, options, folder)
    grid.describe()
    note(f"{len(arms)} variants × {options.seeds} seeds, in {folder.path}")
    if not dry_run:
        with Run(folder.path).locked():
            grid.run()
    return folder


class Grid:
    def __init__(self, arms: dict[str, Recipe], options: CompareOptions, folder: ComparisonFolder) -> None:
        """It checks each arm's data and code."""
        self._written, self.options, self.folder = arms, options, folder
        self._first = next(iter(arms.values()))
        self._stages: dict[str, Recipe] = {}
        self.arms: dict[str, Recipe] = {}
        """With the folders of their stages' models."""
        for label, arm in arms.items():
            home = (
                folder.path if arm.stages == self._first.stages else folder.path / "runs" / folder_name(label)
            )
            *stages, self.arms[label] = plan_stages(arm.model_copy(update={"output": str(home)}))
            self._stages |= {str(stage.output): stage for stage in stages}
        made = [str(Run(Path(output)).model) for output in self._stages]
        first, *others = self.arms.values()
        for recipe in [*self._stages.values(), first]:
            prepare(recipe, made)
        with silenced():
            for recipe in others:
                prepare(recipe, made)
        self._extras: dict[str, Any] = {}

    def differences(self) -> dict[str, dict[str, Any]]:
        return varying_keys({label: arm.model_dump(mode="json") for label, arm in self._written.items()})

    def describe(self) -> None:
        heading, *rows = difference_table(self.differences())
        print_table(heading, rows)

    def run(self) -> None:
        self.folder.claim()
        for output, stage in self._stages.items():
            if error := self._run({f"the stage {Path(output).name}": stage}).get(output):
                raise RunFailed(f"The stage {output} failed. {error}")
        if self.options.tune_lr:
            self._tune()
        seeds = range(self._first.seed, self._first.seed + self.options.seeds)
        # Seed by seed, so that a grid which is stopped has as much of each variant.
        runs = {
            (label, seed): self._job(arm, seed, "runs", folder_name(label))
            for seed in seeds
            for label, arm in self.arms.items()
        }
        errors = self._run({f"{label}, seed {seed}": recipe for (label, seed), recipe in runs.items()})
        entries = [
            Entry(label, seed, _folder(runs[label, seed]), errors.get(str(runs[label, seed].output)))
            for label in self.arms
            for seed in seeds
        ]
        comparison = Comparison(
            entries, self._first.task, self.differences(), self.options.threshold, self._extras
        )
        self.folder.publish(comparison)  # Before the baselines, which take time of their own.
        finished = [arm for label, arm in self.arms.items() if comparison.logs[label]]
        comparison.extras |= measure_baselines(finished, self.options, self.folder)
        self.folder.publish(comparison)

    def _job(self, arm: Recipe, seed: int, *folders: str) -> Recipe:
        output = self.folder.path.joinpath(*folders, f"seed-{seed}")
        return arm.model_copy(update={"seed": seed % 2**32, "output": str(output)})

    def _run(self, recipes: Mapping[str, Recipe]) -> dict[str, str]:
        """Those that are not finished, by name. Returns why each failure failed, by its output."""
        names = {str(recipe.output): name for name, recipe in recipes.items()}
        waiting = [recipe for recipe in recipes.values() if not _is_done(recipe)]
        if not waiting:
            return {}
        kinds = list({Path(str(recipe.output)).parent: recipe for recipe in waiting}.values())
        slots = [{}] if any(map(holds_objects, kinds)) else plan_slots(kinds, len(waiting), self.options.jobs)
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
        seeds = [self._first.seed + MOST_SEEDS + index for index in range(self.options.tune_seeds)]
        trials = {
            label: {
                lr: [
                    self._job(at_rate(arm, lr), seed, "tuning", folder_name(label), f"lr-{lr:g}")
                    for seed in seeds
                ]
                for lr in rates_to_try(arm, given)
            }
            for label, arm in self.arms.items()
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
                self.arms[label], self._written[label] = (
                    at_rate(arms[label], picked["lr"]) for arms in (self.arms, self._written)
                )
                note(f"{label} gets a learning rate of {picked['lr']:g}.")


def _is_done(recipe: Recipe) -> bool:
    return (run := _folder(recipe)).is_done(run_identity(run.with_stored_defaults(recipe)))


def _folder(recipe: Recipe) -> Run:
    return Run(Path(str(recipe.output)))


def rates_to_try(recipe: Recipe, given: Sequence[float]) -> list[float]:
    own = vars(recipe)["optimizer"].lr
    return sorted(set(given or (float(f"{own * factor:.3g}") for factor in FACTORS)))


def at_rate(recipe: Recipe, lr: float) -> Recipe:
    return load_recipe(recipe, {"optimizer.lr": lr})


def pick_rate(trials: Mapping[float, Sequence[Run]]) -> dict[str, Any] | None:
    """The rate with the best mean score. One with a failed run cannot win, so there may be none."""
    by_rate = {lr: [_score(run) for run in runs] for lr, runs in trials.items()}
    scores = {lr: fmean(score or 0 for score in own) for lr, own in by_rate.items() if None not in own}
    if not scores:
        return None
    best = max(scores, key=scores.__getitem__)
    return {
        "lr": best,
        "at_edge": len(trials) > 1 and best in (min(trials), max(trials)),
        "trials": [{"lr": lr, "score": scores.get(lr)} for lr in trials],
    }


def _score(run: Run) -> float | None:
    """A policy pays for its KL, or else the highest rate would always win."""
    if not run.finished:
        return None
    log, after = Log(run), run.summary["eval"]["after"]
    if log.task == "control":
        return mean_over_run(log)
    if log.task == "policy" and after["reward"] is not None:
        return after["reward"] - log.identity["reference_kl"]["coefficient"] * (after["reference_kl"] or 0)
    return after[log.score]
