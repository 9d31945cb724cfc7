"""The noise that a deterministic policy explores with."""

import math

import numpy as np
import torch

from rlhf.core.state import State
from rlhf.recipe.control import ExplorationSettings


class ActionNoise:
    """x′ = k·x + σ·√(1 − k²)·ε: an Ornstein-Uhlenbeck process, sampled exactly. At k = 0 it is Gaussian."""

    def __init__(self, settings: ExplorationSettings, envs: int, size: int) -> None:
        self._std = settings.std
        self._kept = 0.0 if settings.noise == "gaussian" else math.exp(-1 / settings.correlation_steps)
        self._noise, self._running = np.zeros((envs, size)), np.zeros(envs, bool)

    def __call__(self, acting: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """[envs, size] A copy that is not `acting` [envs] is between episodes, and its noise starts anew."""
        kept = self._kept * self._running[:, None]
        fresh = self._std * random.standard_normal(self._noise.shape)
        self._noise, self._running = kept * self._noise + np.sqrt(1 - kept**2) * fresh, acting
        return self._noise

    def state_dict(self) -> State:
        return {"noise": torch.tensor(self._noise), "running": torch.tensor(self._running)}

    def load_state_dict(self, state: State) -> None:
        self._noise, self._running = state["noise"].numpy(), state["running"].numpy()
