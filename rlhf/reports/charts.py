"""Where a chart's lines, bands and ticks lie. `templates/parts.html` draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlhf.experiments.curves import Curve

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and then they repeat as dashes.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
DASHES = ("none", "6 3", "2 3")
LEFT, RIGHT, TOP, BOTTOM = 46, 346, 14, 190


@dataclass(frozen=True)
class Series:
    """One line of a chart."""

    label: str
    curve: Curve
    index: int = 0
    """It picks the colour."""
    band: np.ndarray | None = None
    """How far the band reaches on each side of each point."""
    dots: bool = False

    @property
    def colour(self) -> str:
        return COLOURS[self.index % len(COLOURS)]

    @property
    def dashes(self) -> str:
        return DASHES[self.index // len(COLOURS) % len(DASHES)]


class Scale:
    """An axis, which maps values to pixels."""

    def __init__(self, low: float, high: float, start: float, end: float, log: bool = False) -> None:
        """From the values between `low` and `high` to the pixels between `start` and `end`."""
        self._log, self._pixels = log, [start, end]
        low, high = map(float, self._mapped([low, high]))
        room = 0.0 if high - low > 1e-6 * abs(high) + 1e-12 else abs(high) / 10 or 1.0
        self._range = [low - room, high + room]

    def __call__(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """A value outside the range lands on its edge."""
        return np.interp(self._mapped(values), self._range, self._pixels).round(1)

    def ticks(self) -> list[tuple[float, str]]:
        low, high = self._range
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.5)
        step = max(step, 1) if self._log else step
        positions = step * np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        values = 10.0**positions if self._log else positions
        return list(zip(self(values), map(_short, values), strict=True))

    def _mapped(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.log10(np.maximum(values, 1e-12)) if self._log else np.asarray(values)


@dataclass(frozen=True)
class Chart:
    """A line chart. One without points is not drawn."""

    title: str
    x_label: str
    series: list[Series]
    marks: Sequence[tuple[float, str]] = ()
    """Vertical lines, each with a label."""
    may_be_log: bool = False
    """Whether values that span powers of ten get a logarithmic axis."""

    @property
    def drawn(self) -> list[Series]:
        return [series for series in self.series if len(series.curve.x)]

    @cached_property
    def x(self) -> Scale:
        values = np.concatenate([series.curve.x for series in self.drawn])
        return Scale(min(values.min(), 0), values.max(), LEFT, RIGHT)

    @cached_property
    def y(self) -> Scale:
        """The lines set the range, so that a wide band cannot flatten them."""
        values = np.concatenate([series.curve.y for series in self.drawn])
        low, high = values.min(), values.max()
        if self.may_be_log and 0 < 100 * low < high:
            return Scale(low / 2, high * 2, BOTTOM, TOP, log=True)
        margin = (high - low) / 8
        return Scale(max(low - margin, 0) if low >= 0 else low - margin, high + margin, BOTTOM, TOP)

    def points(self, series: Series) -> list[tuple[float, float]]:
        return list(zip(self.x(series.curve.x), self.y(series.curve.y), strict=True))

    def outline(self, series: Series) -> list[tuple[float, float]]:
        """The polygon of its band."""
        assert series.band is not None
        x, y = series.curve
        edges = [*(y + series.band), *(y - series.band)[::-1]]
        return list(zip(self.x([*x, *x[::-1]]), self.y(edges), strict=True))


def _short(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.5g}{letter}"
    return f"{value:z.5g}"
