"""Metrics for TensorBoard, Weights & Biases and MLflow, through accelerate's trackers. Only if asked for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.recipe.overrides import dotted
from rlhf.recipe.paths import shareable
from rlhf.recipe.schema import Recipe
from rlhf.terminal import is_main_process, note

PROJECT = "rlhf"
# By default W&B also takes the console's output, the command line, paths, code, git's state and the host.
WANDB_SETTINGS = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "host": "",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def check_trackers(recipe: Recipe) -> None:
    for name in recipe.trackers:
        if find_spec(name) is None:
            raise UserError(f"trackers: {name} is not installed. Run: pip install {name}")


class Trackers:
    """The recipe's trackers. One that fails is dropped with a note, since the run's logs hold everything."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._trackers: dict[str, Any] = {}
        for name in recipe.trackers if is_main_process() else ():
            with self._dropped_if_it_fails(name):
                tracker = self._trackers[name] = _tracker(name, folder)
                tracker.start()
                tracker.store_init_configuration(_hyperparameters(recipe))

    def log(self, line: dict[str, Any], prefix: str = "") -> None:
        numbers = {prefix + key: value for key, value in line.items() if type(value) in (int, float)}
        step = numbers.pop(f"{prefix}step")
        self._each(lambda tracker: tracker.log(numbers, step=step))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())

    def _each(self, call: Callable[[Any], object]) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropped_if_it_fails(name):
                call(tracker)

    @contextmanager
    def _dropped_if_it_fails(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._trackers.pop(name, None)
            note(f"The run goes on without {name}, which raised {type(error).__name__}: {error}")


def _hyperparameters(recipe: Recipe) -> dict[str, int | float | str]:
    keys = dotted(shareable(recipe.model_dump(mode="json"), keep_numbers=False))
    return {key: value if isinstance(value, int | float) else str(value) for key, value in keys.items()}


def _tracker(name: str, folder: Path) -> Any:
    from accelerate import PartialState, tracking

    # Both libraries would report to their makers, which nobody has asked for.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    PartialState()  # The trackers' own logging needs it.
    title = f"{folder.parent.name}/{folder.name}"  # In a comparison, the parent names the variant.
    if name == "tensorboard":
        return tracking.TensorBoardTracker("tensorboard", folder)
    if name == "wandb":
        return tracking.WandBTracker(PROJECT, name=title, dir=folder, settings=WANDB_SETTINGS)
    # MLflow tags a run with the user's name, the script's path and git's state, unless a tag is given.
    tags = import_module("mlflow.tracking.context.registry").resolve_tags()
    automatic = [tag for tag in tags if tag.startswith("mlflow.") and tag != "mlflow.source.type"]
    tracker = tracking.MLflowTracker(PROJECT, run_name=title)
    tracker.tags = dict.fromkeys(automatic, "") | (tracker.tags or {})
    return tracker
