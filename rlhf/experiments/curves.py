"""A run's logs as curves."""

import math
from functools import cached_property
from operator import itemgetter
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlhf.reports.metrics import TASKS
from rlhf.runs.folder import Run

Axis = Literal["samples", "seconds"]
MAX_POINTS = 150


class Curve(NamedTuple):
    """The coordinates of a line's points, each [points]."""

    x: np.ndarray
    y: np.ndarray

    def smoothed(self) -> "Curve":
        """Means of both coordinates over a moving window, a twentieth of the run wide."""
        return Curve(*(self._windows(axis).mean(axis=1) for axis in self))

    def spread(self) -> np.ndarray:
        """The standard deviation in each of those windows."""
        return self._windows(self.y).std(axis=1)

    def first_at(self, level: float) -> float | None:
        """The x at which y first reaches `level`, between two points."""
        reached = np.flatnonzero(self.y >= level)
        if not len(reached):
            return None
        around = slice(max(reached[0] - 1, 0), reached[0] + 1)
        return float(np.interp(level, self.y[around], self.x[around]))

    def _windows(self, values: np.ndarray) -> np.ndarray:
        """[points, width]"""
        if not len(values):
            return values[:, None]
        windows = sliding_window_view(values, max(len(values) // 20, 3) if len(values) >= 10 else 1)
        return windows[np.unique(np.linspace(0, len(windows) - 1, MAX_POINTS).astype(int))]


class Log:
    """A run's metrics and evaluations. A line that was damaged, or a value that is no number, is left out."""

    def __init__(self, run: Run) -> None:
        self.run, self.identity = run, run.identity
        self.task: str = self.identity["task"]
        self.score, self.unit = TASKS[self.task]
        self.metrics, self.evaluations = _in_step_order(run.metrics), _in_step_order(run.evaluations)
        self.held_out = all(line.get("held_out", True) for line in self.evaluations)
        """False if the evaluations repeat training rows."""
        self._steps = np.array([0, *(line["step"] for line in self.metrics)])
        self._batch_size = self.identity.get("batch_size", 1)
        if self.task == "reward" and any("rows" in line for line in self.metrics):
            self.unit = "rows"  # Thumbs or ratings.
        # A reward model's batch is filled prompt by prompt, so it can hold fewer than batch_size.
        samples = self._running_total(self.unit) if self.task == "reward" else None
        self._totals = {"samples": samples, "seconds": self._running_total("seconds")}

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self.qualified(self.run.summary)

    def qualified(self, summary: dict[str, Any]) -> dict[str, Any]:
        """With `picked_the_model` where the recipe implies it, since a format-1 summary does not say."""
        keys = self.identity.get("evaluation", {})
        if not keys.get("judge") or keys["keep"] != "best" or keys.get("validation_share"):
            return summary
        after = summary["eval"]["after"] | {"picked_the_model": True}
        return summary | {"eval": summary["eval"] | {"after": after}}

    def at(self, steps: Any, axis: Axis) -> Any:
        """Where these steps lie on `axis`. Seconds are those of training alone."""
        if (totals := self._totals[axis]) is None:
            return np.multiply(steps, self._batch_size if axis == "samples" else 0)
        return np.interp(steps, self._steps, totals)

    def curve(self, key: str, axis: Axis = "samples", evaluated: bool = False) -> Curve:
        """From the training batches or, if `evaluated`, from the evaluations."""
        steps, values = _columns(self.evaluations if evaluated else self.metrics, "step", key)
        return Curve(self.at(steps, axis), values)

    def against_kl(self, key: str, evaluated: bool) -> Curve:
        curve = Curve(*_columns(self.evaluations if evaluated else self.metrics, "reference_kl", key))
        return curve if evaluated else curve.smoothed()

    def spent(self) -> dict[str, float]:
        found = {axis: float(self.at(self._steps[-1], axis)) for axis in get_args(Axis)}
        if self.task == "policy":
            found["prompts"] = found["samples"] / self.identity["algorithm"].get("group_size", 1)
        totals = {key: self._running_total(key) for key in ("updates", "tokens")}
        return found | {key: float(total[-1]) for key, total in totals.items() if total is not None}

    def _running_total(self, key: str) -> np.ndarray | None:
        """[1 + lines], or None if no line has `key`. A step whose line was lost counts as a mean one."""
        values = np.array([_number(line.get(key)) for line in self.metrics])
        if np.isnan(values).all():
            return None
        lost = 0 if self.task == "control" else np.diff(self._steps).clip(min=1) - 1
        mean = np.nanmean(values)
        return np.cumsum([0, *(np.nan_to_num(values, nan=mean) + lost * mean)])


def _in_step_order(lines: list[Any]) -> list[dict[str, Any]]:
    numbered = [line for line in lines if isinstance(line, dict) and _number(line.get("step")) >= 0]
    return sorted(numbered, key=itemgetter("step"))


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan


def _columns(lines: list[dict[str, Any]], *keys: str) -> np.ndarray:
    """[keys, lines] for the lines that have all of them."""
    table = np.array([[_number(line.get(key)) for key in keys] for line in lines]).reshape(-1, len(keys))
    return table[~np.isnan(table).any(axis=1)].T
