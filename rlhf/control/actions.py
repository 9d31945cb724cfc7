"""Action spaces. A policy works in ±1 or counts from 0, so noise has the same size in any environment."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pydantic import BaseModel

from rlhf.errors import UserError

# Some environments write "no bound" as the largest float.
LARGEST_BOUND = 1e9


class DiscreteActions(BaseModel):
    size: int
    start: int

    def to_env(self, choices: np.ndarray) -> np.ndarray:
        """[batch] → [batch]"""
        return choices + self.start


class ContinuousActions(BaseModel):
    shape: list[int]
    dtype: str
    low: list[float | None]
    """Flattened, with None for no bound."""
    high: list[float | None]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounded(self) -> bool:
        return None not in self.low + self.high

    @cached_property
    def _scale(self) -> tuple[np.ndarray, ...]:
        """low, high, centre and half-range, each [size]. Without both bounds, a unit is 1."""
        low, high = np.array(self.low, float), np.array(self.high, float)
        nearest_zero = np.fmin(np.fmax(0, low), high)
        centre = np.where(np.isnan(high + low), nearest_zero, (high + low) / 2)
        return low, high, centre, np.nan_to_num((high - low) / 2, nan=1)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """[batch, size] → [batch, *shape], within the bounds."""
        low, high, centre, half = self._scale
        held = np.fmin(np.fmax(centre + half * actions, low), high)  # These two pass over a NaN bound.
        return held.astype(self.dtype).reshape(-1, *self.shape)


Actions = DiscreteActions | ContinuousActions


def describe_actions(space: Space[Any]) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(size=int(space.n), start=int(space.start))
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise UserError(f"env: the actions must be Discrete or a Box of floats, and these are {space}.")
    low, high = (
        [bound if abs(bound) <= LARGEST_BOUND else None for bound in side.ravel().tolist()]
        for side in (space.low, space.high)
    )
    return ContinuousActions(shape=list(space.shape), dtype=str(space.dtype), low=low, high=high)
