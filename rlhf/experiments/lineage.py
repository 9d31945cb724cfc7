"""The runs that a model descends from, and the rows that they trained it on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.data.splits import READERS, Splits
from rlhf.errors import UserError
from rlhf.recipe.data import DataSettings
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.schema import LanguageRecipe, Recipe
from rlhf.recipe.stages import plan_stages
from rlhf.runs.folder import Run
from rlhf.runs.identity import file_identity
from rlhf.terminal import silenced


def run_at(path: Path) -> Run | None:
    folders = [path, path.parent] if path.name in ("model", "adapter") else [path]
    return next((run for run in map(Run, folders) if run.exists), None)


def recipe_of(run: Run) -> Recipe:
    """With each `stage:NAME` as its folder. A stage's names are those of the run that holds it."""
    path = run.path.resolve()
    if path.parent.name == "stages" and (whole := Run(path.parents[1])).exists:
        for stage in plan_stages(load_recipe(whole.path / "recipe.yaml", output=whole.path)):
            if Path(str(stage.output)) == path:
                return stage
    return plan_stages(load_recipe(run.path / "recipe.yaml", output=run.path))[-1]


def lineage(*models: str | None) -> Iterator[Run]:
    """The runs that made these models, and those that they started from, which may have been deleted."""
    waiting, found = [run_at(Path(model)) for model in models if model], set()
    while waiting:
        if (run := waiting.pop()) and run.path.resolve() not in found:
            found.add(run.path.resolve())
            if run.exists and run.identity["task"] == "control":
                raise UserError(f"{run.path} is a control run, and holds no language model.")
            yield run
            with suppress(UserError):  # Its recipe cannot be read, which makes its history incomplete too.
                recipe = recipe_of(run)
                assert isinstance(recipe, LanguageRecipe)
                waiting += [
                    run_at(Path(recipe.model)),
                    Run(Path(recipe.start_from)) if recipe.start_from else None,
                ]


def original_splits(run: Run, given: DataSettings) -> Splits[Any] | None:
    """As the run split its training file. None if that file has gone or changed."""
    with silenced(), suppress(UserError):
        recipe = recipe_of(run)
        assert isinstance(recipe, LanguageRecipe)
        data = recipe.data
        if data.eval or data.eval_split:  # Then all of the file was trained on, and the other may have gone.
            data = data.model_copy(update={"eval": None, "eval_split": None, "held_out": 0})
        for name in filter(None, dict.fromkeys([data.train, given.train, given.eval])):
            if file_identity(name) == run.identity["data"]["train"]:
                return READERS[recipe.task](data.model_copy(update={"train": name}))
    return None


def trained_before(recipe: LanguageRecipe, planned: Mapping[str, Recipe]) -> list[Any]:
    """The training rows of the starting model, as far as they are known. `planned` gives a model's stage."""
    rows: list[Any] = []
    model = recipe.model
    with silenced(), suppress(UserError):
        while isinstance(stage := planned.get(model), LanguageRecipe):
            rows, model = rows + READERS[stage.task](stage.data).train, stage.model
        for run in lineage(model, recipe.start_from):
            if run.exists and (splits := original_splits(run, recipe.data)):
                rows += splits.train
    return rows
