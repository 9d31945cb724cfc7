"""Advantage estimators: how much better each action did than expected."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rlhf.core.returns import discounted_returns, episode_returns, sum_ahead, td_errors
from rlhf.core.rollout import Rollout
from rlhf.core.statistics import group_total, weighted
from rlhf.parallel.collectives import all_reduce_sum


class Estimate(NamedTuple):
    """What an estimator returns."""

    advantages: Tensor
    """[batch, time]"""
    returns: Tensor | None = None
    """[batch, time] The critic's targets, if there is a critic."""


class Estimator:
    """Turns a rollout into advantages. Subclass it, and name the class as `algorithm.advantage`."""

    uses_critic = False
    """Whether a critic is trained. Without one, `Rollout.values` is None."""
    whole_episodes = False
    """Whether each row must be one whole episode even with a critic. Without one, it always is."""

    def __call__(self, rollout: Rollout) -> Estimate:
        """Sees the process's whole rollout, and may reduce over processes with `core.statistics`."""
        raise NotImplementedError


@dataclass
class GAE(Estimator):
    """A_t = δ_t + γλ·A_{t+1} (Schulman et al. 2016)."""

    gamma: float
    gae_lambda: float
    uses_critic = True

    def __call__(self, rollout: Rollout) -> Estimate:
        assert rollout.values is not None
        advantages = sum_ahead(td_errors(rollout, self.gamma), self.gamma * self.gae_lambda, rollout)
        return Estimate(advantages, advantages + weighted(rollout.values, rollout.action_mask))


@dataclass
class MonteCarlo(Estimator):
    """A_t = G_t − b, with G_t the discounted return from t on (Williams 1992)."""

    gamma: float
    baseline: Literal["none", "mean", "learned"]
    whole_episodes = True

    def __post_init__(self) -> None:
        self.uses_critic = self.baseline == "learned"

    def __call__(self, rollout: Rollout) -> Estimate:
        returns, weights = discounted_returns(rollout, self.gamma), rollout.action_weights
        if self.baseline == "learned":
            assert rollout.values is not None
            return Estimate(returns - rollout.values, returns)
        if self.baseline == "mean":
            # A row's own returns depend on its actions, so in its baseline they would bias the gradient.
            sums, counts = weighted(returns, weights).sum(dim=1), weights.sum(dim=1)
            return Estimate(
                returns - _ratio(all_reduce_sum(sums) - sums, all_reduce_sum(counts) - counts)[:, None]
            )
        return Estimate(returns)


@dataclass
class LeaveOneOut(Estimator):
    """RLOO: A = R − the mean R of the prompt's other episodes (Kool et al. 2019, Ahmadian et al. 2024)."""

    gamma: float

    def __call__(self, rollout: Rollout) -> Estimate:
        centred, size = _centred_in_group(rollout, self.gamma)
        # R − the mean of the others = (R − the mean of all)·n/(n − 1)
        return _for_each_action(centred * _ratio(size, size - rollout.weights), rollout)


@dataclass
class Standardised(Estimator):
    """GRPO: A = (R − mean R)/std R, over the prompt's episodes (Shao et al. 2024)."""

    gamma: float

    def __call__(self, rollout: Rollout) -> Estimate:
        centred, size = _centred_in_group(rollout, self.gamma)
        squares = group_total(weighted(centred.square(), rollout.weights), rollout.prompt_ids)
        return _for_each_action(centred / (_ratio(squares, size - 1).sqrt() + 1e-4), rollout)


def _centred_in_group(rollout: Rollout, gamma: float) -> tuple[Tensor, Tensor]:
    """Each row's return minus its group's mean, and its group's size. Both are [batch]."""
    # In fp32 the mean of equal rewards can differ from them, and a division by their std magnifies that.
    returns, weights = episode_returns(rollout, gamma).double(), rollout.weights.double()
    size = group_total(weights, rollout.prompt_ids)
    mean = _ratio(group_total(weighted(returns, weights), rollout.prompt_ids), size)
    return (returns - mean).float(), size.float()


def _for_each_action(advantages: Tensor, rollout: Rollout) -> Estimate:
    """From [batch]."""
    return Estimate(advantages[:, None].expand_as(rollout.rewards))


def _ratio(amount: Tensor, count: Tensor) -> Tensor:
    """amount / count, and 0 where there is nothing to count."""
    return torch.where(count > 0, amount / count, 0)
