"""A run's logs as curves."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlhf.runs.folder import Run

Axis = Literal["samples", "seconds"]
SCORES = {"policy": "reward", "control": "return", "reward": "accuracy", "sft": "accuracy", "dpo": "accuracy"}
SAMPLES = {
    "policy": "completions",
    "control": "environment steps",
    "reward": "pairs",
    "sft": "examples",
    "dpo": "pairs",
}
MOST_POINTS = 150


class Curve(NamedTuple):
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
        return windows[np.unique(np.linspace(0, len(windows) - 1, MOST_POINTS).astype(int))]


class Log:
    def __init__(self, run: Run) -> None:
        self.run, self.identity = run, run.identity
        self.task: str = self.identity["task"]
        self.metrics, self.evaluations = run.metrics, run.evaluations
        self.score = SCORES[self.task]
        """The metric that training raises."""
        self._steps = np.array([0, *(line["step"] for line in self.metrics)])
        self._seconds = np.cumsum([0, *(line["seconds"] for line in self.metrics)])

    def at(self, steps: Any, axis: Axis) -> Any:
        """Where these steps lie on `axis`. Seconds are those of training alone."""
        if axis == "seconds":
            return np.interp(steps, self._steps, self._seconds)
        return np.multiply(steps, self.identity.get("batch_size", 1))

    def curve(self, key: str, axis: Axis = "samples", held_out: bool = False) -> Curve:
        steps, values = _columns(self.evaluations if held_out else self.metrics, "step", key)
        return Curve(self.at(steps, axis), values)

    def against_kl(self, key: str, held_out: bool) -> Curve:
        curve = Curve(*_columns(self.evaluations if held_out else self.metrics, "reference_kl", key))
        return curve if held_out else curve.smoothed()

    def spent(self) -> dict[str, float]:
        samples = float(self.at(self._steps[-1], "samples"))
        found = {"samples": samples, "seconds": float(self._seconds[-1])}
        if self.task == "policy":
            found["prompts"] = samples / self.identity["algorithm"].get("group_size", 1)
        counted = [key for key in ("updates", "tokens") if self.metrics and key in self.metrics[0]]
        return found | {key: sum(line[key] for line in self.metrics) for key in counted}


def _columns(lines: list[dict[str, Any]], *keys: str) -> np.ndarray:
    """[keys, lines] for the lines that have all of them."""
    table = np.array([[line.get(key) for key in keys] for line in lines], float).reshape(-1, len(keys))
    return table[np.isfinite(table).all(axis=1)].T
