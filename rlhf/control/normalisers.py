"""Running statistics that put observations and rewards on a scale near 1."""

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

LIMIT = 10.0
# The weight of the starting guess of 0 ± 1, which would distort a feature of a very different size.
_PRIOR = 1e-20


class ObservationNormaliser(nn.Module):
    KEPT = ("_seen", "mean", "scale")
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int, active: bool) -> None:
        super().__init__()
        self.active, self._seen = active, RunningMeanStd(_PRIOR, (size,))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def observe(self, observations: np.ndarray) -> None:
        """[count, size]"""
        if self.active and len(observations):
            self._seen.update(observations.astype(np.float64))
            self.mean = torch.tensor(self._seen.mean).float()
            self.scale = torch.tensor(self._seen.var + 1e-16).rsqrt().float()

    def forward(self, observations: Tensor) -> Tensor:
        """[..., size] → [..., size]"""
        return (
            ((observations - self.mean) * self.scale).clamp_(-LIMIT, LIMIT) if self.active else observations
        )


class RewardNormaliser:
    """It only scales, since a shift or a clip would change which policy is best."""

    KEPT = ("_seen",)

    def __init__(self, envs: int, gamma: float, active: bool) -> None:
        self.active, self._gamma = active, gamma
        self._seen, self._so_far = RunningMeanStd(_PRIOR), np.zeros(envs)

    def observe(self, rewards: np.ndarray, acted: np.ndarray, ended: np.ndarray) -> None:
        """Each is [envs, time]."""
        if not (self.active and acted.any()):
            return
        sums = np.empty_like(rewards, dtype=np.float64)
        for t in range(rewards.shape[1]):
            sums[:, t] = self._gamma * self._so_far + rewards[:, t]
            self._so_far = sums[:, t] * (acted[:, t] & ~ended[:, t])
        self._seen.update(sums[acted])

    def __call__(self, rewards: Tensor) -> Tensor:
        size = float(np.sqrt(self._seen.var + self._seen.mean**2))
        return rewards / (size + 1e-8) if self.active else rewards
