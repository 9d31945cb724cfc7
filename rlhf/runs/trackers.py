"""Metrics for TensorBoard, Weights & Biases and MLflow, through accelerate's trackers. Only if asked for."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.recipe.overrides import dotted
from rlhf.recipe.paths import shareable
from rlhf.recipe.schema import Recipe
from rlhf.terminal import is_main_process, note

PROJECT = "rlhf"


def check_trackers(recipe: Recipe) -> None:
    for name in recipe.trackers:
        if find_spec(name) is None:
            raise UserError(f"trackers: {name} is not installed. Run: pip install {name}")


class Trackers:
    """One that fails is dropped with a note, since the run's own logs hold everything."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._trackers = {name: _tracker(name, folder) for name in recipe.trackers if is_main_process()}
        keys = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in dotted(shareable(recipe.model_dump(mode="json"))).items()
        }
        self._each(lambda tracker: tracker.start())
        self._each(lambda tracker: tracker.store_init_configuration(keys))

    def log(self, line: dict[str, Any], prefix: str = "") -> None:
        numbers = {prefix + key: value for key, value in line.items() if type(value) in (int, float)}
        step = numbers.pop(f"{prefix}step")
        self._each(lambda tracker: tracker.log(numbers, step=step))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())

    def _each(self, call: Callable[[Any], object]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._trackers[name]
                note(f"The run goes on without {name}, which raised {type(error).__name__}: {error}")


def _tracker(name: str, folder: Path) -> Any:
    from accelerate import PartialState, tracking

    PartialState()  # The trackers' own logging needs it.
    title = f"{folder.parent.name}/{folder.name}"  # In a comparison, the parent names the variant.
    if name == "tensorboard":
        return tracking.TensorBoardTracker("tensorboard", folder)
    if name == "wandb":
        return tracking.WandBTracker(PROJECT, name=title, dir=folder)
    return tracking.MLflowTracker(PROJECT, run_name=title)
