"""The replay buffer."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.control.environments import Experience


class Transitions(NamedTuple):
    observations: Tensor
    """[batch, observation]"""
    actions: Tensor
    """[batch, action] Unscaled."""
    rewards: Tensor
    """[batch]"""
    next_observations: Tensor
    """[batch, observation]"""
    goes_on: Tensor
    """[batch] 0 after a terminal state, and otherwise 1, at a time limit too."""


class ReplayBuffer:
    def __init__(self, capacity: int, observation_size: int, action_size: int) -> None:
        self._widths = [observation_size, action_size, 1, observation_size, 1]
        self._rows = torch.empty(capacity, sum(self._widths))
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self._rows))

    def add(self, experience: Experience) -> None:
        """Its draws must be the actions themselves. The oldest transitions make room."""
        before, actions, rewards, after, terminated, _, acted = experience
        rows = np.concatenate([before, actions, rewards[..., None], after, ~terminated[..., None]], axis=-1)
        rows = rows.swapaxes(0, 1)[acted.T][-len(self._rows) :]
        self._rows.numpy()[(self.added + np.arange(len(rows))) % len(self._rows)] = rows
        self.added += len(rows)

    def sample(self, size: int, random: torch.Generator) -> Transitions:
        rows = self._rows.index_select(0, torch.randint(len(self), (size,), generator=random))
        before, actions, rewards, after, goes_on = rows.split(self._widths, dim=1)
        return Transitions(before, actions, rewards[:, 0], after, goes_on[:, 0])

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows[: len(self)].clone(), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows, self.added = state["rows"], state["added"]
        if len(rows) != len(self):  # The capacity has changed.
            rows = rows.roll(-self.added, dims=0)[-len(self._rows) :]
            self.added = len(rows)
        self._rows[: len(rows)] = rows
