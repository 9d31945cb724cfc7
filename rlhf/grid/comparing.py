"""A whole comparison: check, run the shared stages, tune, run the grid, and report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.analysis.comparison import Comparison, Entry
from rlhf.analysis.comparison_tables import difference_table
from rlhf.errors import RunFailed
from rlhf.grid.arms import folder_name
from rlhf.grid.baselines import measure_baselines
from rlhf.grid.folder import ComparisonFolder
from rlhf.grid.options import MOST_SEEDS, CompareOptions
from rlhf.grid.pool import holds_objects, run_all
from rlhf.grid.slots import plan_slots
from rlhf.grid.tuning import at_rate, pick_rate, rates_to_try
from rlhf.preparing import prepare
from rlhf.recipe.overrides import varying_keys
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stages import plan_stages
from rlhf.runs.folder import Run
from rlhf.runs.identity import run_identity
from rlhf.runs.tables import print_table
from rlhf.terminal import note, silenced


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
        waiting = [recipe for recipe in recipes.values() if not _folder(recipe).is_done(run_identity(recipe))]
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
        seeds = [self._first.seed + MOST_SEEDS + place for place in range(self.options.tune_seeds)]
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


def _folder(recipe: Recipe) -> Run:
    return Run(Path(str(recipe.output)))
