"""Sums of rewards along time. A step in which the policy did not act is passed over."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.core.rollout import Rollout


def sum_ahead(terms: Tensor, discount: float, rollout: Rollout) -> Tensor:
    """[batch, time] x_t = terms_t + discount·x_{t+1} up to the episode's end, and 0 outside actions."""
    acted = rollout.action_mask
    decay = torch.where(acted, discount * ~rollout.ends, 1.0)
    return torch.where(acted, _scan(torch.where(acted, terms, 0), decay), 0)


def discounted_returns(rollout: Rollout, gamma: float) -> Tensor:
    """[batch, time] G_t = r_t + γ·G_{t+1}. After an end, G is the bootstrap value."""
    last = torch.where(rollout.ends, rollout.bootstrap, 0)
    return sum_ahead(rollout.rewards + gamma * last, gamma, rollout)


def episode_returns(rollout: Rollout, gamma: float = 1.0) -> Tensor:
    """[batch] G at each row's first action."""
    first = rollout.action_mask.int().argmax(dim=1, keepdim=True)
    return discounted_returns(rollout, gamma).gather(1, first)[:, 0]


def td_errors(rollout: Rollout, gamma: float) -> Tensor:
    """[batch, time] δ_t = r_t + γ·V(s_{t+1}) − V(s_t)"""
    assert rollout.values is not None
    acted = rollout.action_mask
    at_next_action = _ahead(_scan(torch.where(acted, rollout.values, 0), (~acted).float()), 1)
    after = torch.where(rollout.ends, rollout.bootstrap, at_next_action)
    return rollout.rewards + gamma * after - rollout.values


def _scan(terms: Tensor, decay: Tensor) -> Tensor:
    """x_t = terms_t + decay_t·x_{t+1}, all [batch, time]. Each pass doubles the span that is summed."""
    span = 1
    while span < terms.shape[1]:
        terms, decay = terms + decay * _ahead(terms, span), decay * _ahead(decay, span)
        span *= 2
    return terms


def _ahead(values: Tensor, steps: int) -> Tensor:
    """[batch, time] The value `steps` later, and 0 past the edge."""
    return F.pad(values[:, steps:], (0, steps))
