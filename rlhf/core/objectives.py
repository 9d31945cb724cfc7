"""Losses, as a term for each action. Only the learner sums and divides them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.core.kl import TrustRegion
from rlhf.core.policy import KLDirection, Outputs
from rlhf.core.rollout import Rollout

Terms = dict[str, Tensor]


class Objective:
    """A loss for each action. Subclass it, and name the class as `algorithm.objective`."""

    kl_to_old: KLDirection | None = None
    """Set this to get the exact KL in `outputs`, and its mean after each rollout in `adapt`."""

    def __call__(self, outputs: Outputs, batch: Rollout, advantages: Tensor) -> Terms:
        """`policy_loss`, which is minimised, and any other terms to log. All are [batch, time]."""
        raise NotImplementedError

    def adapt(self, update_kl: float) -> dict[str, float]:
        """Respond to the KL that a rollout's updates covered. Returns metrics."""
        return {}

    def damping(self, advantage_variance: Tensor) -> float:
        """A factor on the policy's learning rate, for a rollout whose advantages have this variance."""
        return 1.0


class ScoreFunction(Objective):
    """Maximise ρ·A. In a rollout's first update ρ is 1, and the gradient is A·∇log π."""

    def __call__(self, outputs: Outputs, batch: Rollout, advantages: Tensor) -> Terms:
        return {"policy_loss": -probability_ratio(outputs, batch) * advantages}


@dataclass
class ClippedRatio(Objective):
    """PPO-Clip: maximise min(ρ·A, clip(ρ, 1 − low, 1 + high)·A)."""

    low: float
    high: float

    def __call__(self, outputs: Outputs, batch: Rollout, advantages: Tensor) -> Terms:
        ratio = probability_ratio(outputs, batch)
        free = ratio * advantages
        clipped = ratio.clamp(1 - self.low, 1 + self.high) * advantages
        return {"policy_loss": -torch.minimum(free, clipped), "clip_fraction": (clipped < free).float()}


@dataclass
class PenalisedRatio(Objective):
    """PPO-Penalty: maximise ρ·A − β·KL, with the KL exact over the action distribution."""

    trust_region: TrustRegion
    kl_to_old: KLDirection | None = "new-old"

    def __call__(self, outputs: Outputs, batch: Rollout, advantages: Tensor) -> Terms:
        assert outputs.kl_to_old is not None
        gain = probability_ratio(outputs, batch) * advantages
        return {"policy_loss": self.trust_region.coefficient * outputs.kl_to_old - gain}

    def adapt(self, update_kl: float) -> dict[str, float]:
        metrics = {"trust_region_kl": update_kl, "trust_region_coefficient": self.trust_region.coefficient}
        self.trust_region.adapt(update_kl)
        return metrics

    def damping(self, advantage_variance: Tensor) -> float:
        return self.trust_region.damping(float(advantage_variance))


def probability_ratio(outputs: Outputs, batch: Rollout) -> Tensor:
    """[batch, time] ρ = π/π_old, and 1 where there was no action."""
    assert batch.log_prob is not None
    return torch.where(batch.action_mask, outputs.log_prob - batch.log_prob, 0).exp()


def value_loss(value: Tensor, batch: Rollout, clip: float | None) -> Tensor:
    """[batch, time] ½(V − return)², or the larger of that and the same with V held near the old value."""
    assert batch.values is not None and batch.returns is not None
    error = (value - batch.returns).square()
    if clip is not None:
        old = torch.where(batch.action_mask, batch.values, 0)
        error = torch.maximum(error, (old + (value - old).clamp(-clip, clip) - batch.returns).square())
    return error / 2
