"""From a network's outputs, [..., features], to actions.

A draw is what the policy picked: a choice [...], or a vector [..., size] before any squashing.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal, kl_divergence

from rlhf.control.actions import Actions, ContinuousActions
from rlhf.errors import UserError
from rlhf.recipe.control import HeadName

LOG_STD_RANGE = (-10.0, 2.0)


class Head:
    """By itself, the deterministic `linear` head."""

    def mode(self, outputs: Tensor) -> Tensor:
        """The deterministic draw."""
        return outputs

    def draw(self, outputs: Tensor, random: torch.Generator) -> Tensor:
        return self.mode(outputs)

    def action(self, draws: Tensor) -> Tensor:
        return draws

    def distribution(self, outputs: Tensor) -> Distribution:
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, draws: Tensor) -> Tensor:
        """[...] of the action that each draw gives."""
        return self._joint(self.distribution(outputs).log_prob(draws))

    def entropy(self, outputs: Tensor) -> Tensor:
        """[...]"""
        return self._joint(self.distribution(outputs).entropy())

    def kl(self, first: Tensor, second: Tensor) -> Tensor:
        """[...] KL(first ‖ second), which squashing both leaves as it is."""
        return self._joint(kl_divergence(self.distribution(first), self.distribution(second)))

    def _joint(self, terms: Tensor) -> Tensor:
        return terms.sum(dim=-1)


class TanhHead(Head):
    def action(self, draws: Tensor) -> Tensor:
        return draws.tanh()


class CategoricalHead(Head):
    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=-1)

    def draw(self, outputs: Tensor, random: torch.Generator) -> Tensor:
        # The Gumbel-max trick.
        return (outputs - torch.empty_like(outputs).exponential_(generator=random).log_()).argmax(dim=-1)

    def distribution(self, outputs: Tensor) -> Distribution:
        return Categorical(logits=outputs, validate_args=False)

    def _joint(self, terms: Tensor) -> Tensor:
        return terms


class GaussianHead(Head):
    """The outputs are the means and then the log spreads."""

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, dim=-1)[0]

    def draw(self, outputs: Tensor, random: torch.Generator) -> Tensor:
        """Reparameterised, so that a gradient passes through it."""
        mean, std = _mean_and_std(outputs)
        return mean + std * torch.randn(mean.shape, generator=random)

    def distribution(self, outputs: Tensor) -> Distribution:
        return Normal(*_mean_and_std(outputs), validate_args=False)


class SquashedGaussianHead(GaussianHead, TanhHead):
    def __init__(self) -> None:
        nodes, weights = np.polynomial.hermite_e.hermegauss(32)
        self._nodes, self._weights = (
            torch.tensor(nodes).float(),
            torch.tensor(weights / weights.sum()).float(),
        )

    def log_prob(self, outputs: Tensor, draws: Tensor) -> Tensor:
        return super().log_prob(outputs, draws) - _log_tanh_slope(draws).sum(dim=-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """The Gaussian's, plus the mean log slope of tanh by Gauss-Hermite quadrature."""
        mean, std = _mean_and_std(outputs)
        slopes = _log_tanh_slope(mean[..., None] + std[..., None] * self._nodes)
        return super().entropy(outputs) + (slopes @ self._weights).sum(dim=-1)


def _mean_and_std(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = outputs.chunk(2, dim=-1)
    return mean, log_std.clamp(*LOG_STD_RANGE).exp()


def _log_tanh_slope(draws: Tensor) -> Tensor:
    """log(1 − tanh²), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - draws - F.softplus(-2 * draws))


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
