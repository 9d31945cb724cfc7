"""How noisy each estimator's policy gradient is, on the same rollouts and the same weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.core.advantages import Estimator
from rlhf.core.policy import Needs, Policy
from rlhf.core.rollout import Rollout
from rlhf.core.statistics import weighted
from rlhf.core.weights import Weights


class Noise(NamedTuple):
    variance: float
    """E‖g − E g‖² for one rollout's gradient g."""
    signal: float
    """‖E g‖², estimated without bias. With few rollouts it can come out below 0."""
    scale: float
    """The mean square of the advantages."""


def gradient_noise(
    policy: Policy, weights: Weights, estimator: Estimator, rollouts: Sequence[Rollout]
) -> Noise:
    """For g = ∇ Σ A·log π / episodes, with no whitening or clipping. It takes two or more rollouts."""
    count, gradient_sum, squares, scale = len(rollouts), torch.zeros(()), 0.0, 0.0
    for rollout in rollouts:
        with torch.no_grad():
            advantages = weighted(estimator(rollout).advantages, rollout.action_weights)
        gradient = _gradient(policy, weights, rollout, advantages)
        gradient_sum = gradient + gradient_sum
        squares += _square(gradient)
        scale += _square(advantages) / max(float(rollout.action_weights.sum()), 1) / count
    variance = max(squares - _square(gradient_sum) / count, 0) / (count - 1)
    return Noise(variance, _square(gradient_sum) / count**2 - variance / count, scale)


def _gradient(policy: Policy, weights: Weights, rollout: Rollout, advantages: Tensor) -> Tensor:
    """[weights] for `advantages` [batch, time]."""
    weights.clear_gradients()
    for rows in policy.split(rollout, Needs()):
        batch = rollout[rows]
        gains = weighted(policy(batch, Needs()).log_prob, batch.action_mask) * advantages[rows]
        (gains.sum() / len(rollout)).backward()
    return weights.take_gradient()


def _square(cells: Tensor) -> float:
    return float(cells.square().sum())
