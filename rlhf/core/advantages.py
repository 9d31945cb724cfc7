"""Advantage estimators: how much better each action did than expected."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rlhf.core.rollout import Rollout


class Estimate(NamedTuple):
    advantages: Tensor
    """[batch, time]"""
    returns: Tensor
    """[batch, time] The critic's targets."""


class Estimator(Protocol):
    def __call__(self, rollout: Rollout) -> Estimate:
        """Sees the process's whole rollout, and may reduce over processes with `core.distributed`."""


@dataclass(frozen=True)
class GAE:
    """A_t = δ_t + γλ·A_{t+1}, with δ_t = r_t + γ·V(s_{t+1}) − V(s_t) (Schulman et al. 2016)."""

    gamma: float
    gae_lambda: float

    def __call__(self, rollout: Rollout) -> Estimate:
        advantages = torch.zeros_like(rollout.rewards)
        next_value = next_advantage = advantages.new_zeros(len(rollout))
        for t in reversed(range(advantages.shape[1])):
            acted, ended, value = rollout.action_mask[:, t], rollout.ends[:, t], rollout.values[:, t]
            value_after = torch.where(ended, rollout.bootstrap[:, t], next_value)
            delta = rollout.rewards[:, t] + self.gamma * value_after - value
            advantage = delta + self.gamma * self.gae_lambda * torch.where(ended, 0, next_advantage)
            advantages[:, t] = torch.where(acted, advantage, 0)
            # A step in which the policy did not act is passed over, as if it were not there.
            next_advantage = torch.where(acted, advantage, next_advantage)
            next_value = torch.where(acted, value, next_value)
        return Estimate(advantages, torch.where(rollout.action_mask, advantages + rollout.values, 0))
