"""Copies of an environment that are spread over processes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlhf.core.distributed import gather, own_share, process_index


class SpreadEnvs(VectorEnv):
    """Each process steps its share, and sees what all copies did. So the run is that of one process."""

    def __init__(self, make: Callable[[int], VectorEnv], count: int, divisible: bool) -> None:
        """A native vector form has one random stream, so it is not `divisible`, and one process steps it."""
        self._share = own_share(count) if divisible else range(count if process_index() == 0 else 0)
        self.own, self.num_envs = make(max(len(self._share), 1)), count
        self.single_action_space = self.own.single_action_space
        self.single_observation_space = self.own.single_observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        assert seed is not None
        return self._joined(lambda: self.own.reset(seed=seed + self._share.start))

    def step(self, actions: Any) -> Any:
        return self._joined(lambda: self.own.step(actions[self._share.start : self._share.stop]))

    def close_extras(self, **_: Any) -> None:
        self.own.close()

    def _joined(self, act: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Each array that `act` gives, over all copies, and an empty `info`."""
        columns = zip(*gather([act()[:-1]] if self._share else []), strict=True)
        return *map(np.concatenate, columns), {}
