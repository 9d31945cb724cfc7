"""Small fully connected networks, and the running statistics that scale their inputs and rewards."""

import math
from itertools import pairwise

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

from rlhf.core.state import State
from rlhf.recipe.control import Activation

_ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}

OBSERVATION_CLIP = 10.0
# The weight of the starting guess of 0 ± 1, which would distort a feature of a very different size.
_PRIOR = 1e-20


class MLP(nn.Module):
    """A fully connected network."""

    def __init__(self, sizes: list[int], activation: Activation, output_gain: float = 1.0) -> None:
        """`sizes` runs from the input to the output. The weights start orthogonal."""
        super().__init__()
        self._activation = _ACTIVATIONS[activation]
        layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
        self.hidden, self.last = nn.ModuleList(layers[:-1]), layers[-1]

    def features(self, inputs: Tensor) -> Tensor:
        """[..., inputs] → [..., last hidden width]"""
        for layer in self.hidden:
            inputs = self._activation(layer(inputs))
        return inputs

    def forward(self, inputs: Tensor) -> Tensor:
        return self.last(self.features(inputs))


class Critics(nn.Module):
    """One or two Q functions. Each layer of both is one batched product."""

    def __init__(self, count: int, sizes: list[int], activation: Activation) -> None:
        super().__init__()
        self.count, self._activation = count, _ACTIVATIONS[activation]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise([*sizes, 1]):
            bound = inputs**-0.5
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-bound, bound))
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """[batch, observation] and [batch, action] → [count, batch]"""
        states = torch.cat([observations, actions], dim=1).expand(self.count, -1, -1)
        for index, (weight, bias) in enumerate(self._layers):
            states = torch.baddbmm(bias, self._activation(states) if index else states, weight)
        return states[..., 0]


class RunningMoments(RunningMeanStd):
    """Gymnasium's running mean and variance, with checkpoint state."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__(_PRIOR, shape)

    def state_dict(self) -> State:
        return {
            "mean": torch.tensor(self.mean),
            "variance": torch.tensor(self.var),
            "count": float(self.count),
        }

    def load_state_dict(self, state: State) -> None:
        self.mean, self.var, self.count = state["mean"].numpy(), state["variance"].numpy(), state["count"]


class ObservationNormaliser(nn.Module):
    """Standardises observations by their running mean and variance, and clips them."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int, active: bool) -> None:
        super().__init__()
        self.active, self.moments = active, RunningMoments((size,))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def observe(self, observations: np.ndarray) -> None:
        """[count, size]"""
        if self.active and len(observations):
            self.moments.update(observations.astype(np.float64))
            self.mean = torch.tensor(self.moments.mean).float()
            self.scale = torch.tensor(self.moments.var + 1e-16).rsqrt().float()

    def forward(self, observations: Tensor) -> Tensor:
        """[..., size] → [..., size]"""
        return (
            ((observations - self.mean) * self.scale).clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)
            if self.active
            else observations
        )


class RewardNormaliser:
    """Divides rewards by the running root mean square of the discounted return.

    It only scales, since a shift or a clip would change which policy is best.
    """

    def __init__(self, envs: int, gamma: float, active: bool) -> None:
        self.active, self._gamma = active, gamma
        self.moments, self._returns = RunningMoments(), np.zeros(envs)

    def observe(self, rewards: np.ndarray, acted: np.ndarray, ended: np.ndarray) -> None:
        """Each is [envs, time]."""
        if not (self.active and acted.any()):
            return
        sums = np.empty_like(rewards, dtype=np.float64)
        for t in range(rewards.shape[1]):
            sums[:, t] = self._gamma * self._returns + rewards[:, t]
            self._returns = sums[:, t] * (acted[:, t] & ~ended[:, t])
        self.moments.update(sums[acted])

    def state_dict(self) -> State:
        """The returns of the episodes in progress. `moments` outlives them, so it is saved apart."""
        return {"returns": torch.tensor(self._returns)}

    def load_state_dict(self, state: State) -> None:
        self._returns = state["returns"].numpy()

    def __call__(self, rewards: Tensor) -> Tensor:
        size = float(np.sqrt(self.moments.var + self.moments.mean**2))
        return rewards / (size + 1e-8) if self.active else rewards
