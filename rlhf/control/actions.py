"""Action spaces, and the heads that turn a network's outputs, [..., features], into actions.

A policy works in ±1 or counts from 0, so noise has the same size in any environment. A sample is what the
policy drew: an index [...], or a vector [..., size] before any squashing.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from pydantic import BaseModel
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal, kl_divergence

from rlhf.errors import UserError
from rlhf.recipe.control import HeadName

# Some environments write "no bound" as the largest float.
LARGEST_BOUND = 1e9
LOG_STD_RANGE = (-10.0, 2.0)


class DiscreteActions(BaseModel):
    """A `Discrete` space of `size` actions, numbered from `start`."""

    size: int
    start: int

    def to_env(self, choices: np.ndarray) -> np.ndarray:
        """[batch] → [batch]"""
        return choices + self.start


class ContinuousActions(BaseModel):
    """A `Box` of floats."""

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
        clipped = np.fmin(np.fmax(centre + half * actions, low), high)  # These two ignore a NaN bound.
        return clipped.astype(self.dtype).reshape(-1, *self.shape)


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


class Head:
    """The base of all heads. By itself it is the deterministic `linear` head."""

    def mode(self, outputs: Tensor) -> Tensor:
        """The most likely sample."""
        return outputs

    def sample(self, outputs: Tensor, random: torch.Generator) -> Tensor:
        return self.mode(outputs)

    def action(self, samples: Tensor) -> Tensor:
        return samples

    def distribution(self, outputs: Tensor) -> Distribution:
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, samples: Tensor) -> Tensor:
        """[...] of the action that each sample gives."""
        return self._joint(self.distribution(outputs).log_prob(samples))

    def entropy(self, outputs: Tensor) -> Tensor:
        """[...]"""
        return self._joint(self.distribution(outputs).entropy())

    def kl(self, first: Tensor, second: Tensor) -> Tensor:
        """[...] KL(first ‖ second), which is the same after squashing."""
        return self._joint(kl_divergence(self.distribution(first), self.distribution(second)))

    def _joint(self, terms: Tensor) -> Tensor:
        return terms.sum(dim=-1)


class TanhHead(Head):
    """Deterministic, with actions squashed to ±1."""

    def action(self, samples: Tensor) -> Tensor:
        return samples.tanh()


class CategoricalHead(Head):
    """The outputs are the logits of discrete actions."""

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=-1)

    def sample(self, outputs: Tensor, random: torch.Generator) -> Tensor:
        # The Gumbel-max trick.
        return (outputs - torch.empty_like(outputs).exponential_(generator=random).log_()).argmax(dim=-1)

    def distribution(self, outputs: Tensor) -> Distribution:
        return Categorical(logits=outputs, validate_args=False)

    def _joint(self, terms: Tensor) -> Tensor:
        return terms


class GaussianHead(Head):
    """A diagonal Gaussian. The outputs are the means and then the log standard deviations."""

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, dim=-1)[0]

    def sample(self, outputs: Tensor, random: torch.Generator) -> Tensor:
        """Reparameterised, so that a gradient passes through it."""
        mean, std = _mean_and_std(outputs)
        return mean + std * torch.randn(mean.shape, generator=random)

    def distribution(self, outputs: Tensor) -> Distribution:
        return Normal(*_mean_and_std(outputs), validate_args=False)


class SquashedGaussianHead(GaussianHead, TanhHead):
    """tanh of a Gaussian sample, with the density corrected, as in SAC."""

    def __init__(self) -> None:
        nodes, weights = np.polynomial.hermite_e.hermegauss(32)
        self._nodes = torch.tensor(nodes).float()
        self._weights = torch.tensor(weights / weights.sum()).float()

    def log_prob(self, outputs: Tensor, samples: Tensor) -> Tensor:
        return super().log_prob(outputs, samples) - _log_tanh_slope(samples).sum(dim=-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """The Gaussian's, plus the mean log slope of tanh by Gauss-Hermite quadrature."""
        mean, std = _mean_and_std(outputs)
        slopes = _log_tanh_slope(mean[..., None] + std[..., None] * self._nodes)
        return super().entropy(outputs) + (slopes @ self._weights).sum(dim=-1)


def _mean_and_std(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = outputs.chunk(2, dim=-1)
    return mean, log_std.clamp(*LOG_STD_RANGE).exp()


def _log_tanh_slope(samples: Tensor) -> Tensor:
    """log(1 − tanh²), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - samples - F.softplus(-2 * samples))


HEADS: dict[HeadName, type[Head]] = {
    "categorical": CategoricalHead,
    "gaussian": GaussianHead,
    "squashed-gaussian": SquashedGaussianHead,
    "tanh": TanhHead,
    "linear": Head,
}

_ON_POLICY: list[HeadName] = ["categorical", "gaussian", "squashed-gaussian"]
# The heads that each algorithm can train. `auto` takes the first that suits the actions.
_TRAINED_BY: dict[str, list[HeadName]] = {
    **dict.fromkeys(["reinforce", "a2c", "ppo-clip", "ppo-penalty"], _ON_POLICY),
    "ddpg": ["tanh"],
    "td3": ["tanh"],
    "sac": ["squashed-gaussian"],
    "compatible-dpg": ["tanh", "linear"],
}


def choose_head(wanted: str, algorithm: str, actions: Actions) -> HeadName:
    suited: list[HeadName]
    if not isinstance(actions, ContinuousActions):
        kind, suited = "discrete", ["categorical"]
    elif actions.bounded:
        kind, suited = "continuous", ["gaussian", "squashed-gaussian", "tanh", "linear"]
    else:
        kind, suited = "unbounded", ["gaussian", "linear"]
    heads = {name: [head for head in heads if head in suited] for name, heads in _TRAINED_BY.items()}
    if not heads[algorithm]:
        able = ", ".join(name for name in heads if heads[name])
        raise UserError(
            f"algorithm.name: {algorithm} cannot take this env's {kind} actions. Use one of {able}."
        )
    for head in heads[algorithm]:
        if wanted in ("auto", head):
            return head
    raise UserError(f"network.head: {algorithm} on {kind} actions takes {' or '.join(heads[algorithm])}.")
