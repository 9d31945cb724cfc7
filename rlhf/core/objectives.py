"""Losses, as a term for each action. Only the learner sums and divides them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.core.kl import TrustRegion
from rlhf.core.policy import KLDirection, Outputs
from rlhf.core.rollout import Rollout

Terms = dict[str, Tensor]


class Objective:
    kl_to_old: KLDirection | None = None
    """Set this to get the exact KL in `outputs`, and its mean after each rollout in `adapt`."""

    def __call__(self, outputs: Outputs, batch: Rollout, advantages: Tensor) -> Terms:
        """`policy_loss`, which is minimised, and any other terms to log. All are [batch, time]."""
        raise NotImplementedError

    def adapt(self, update_kl: float) -> dict[str, float]:
        """Respond to the KL that a rollout's updates covered. Returns metrics."""
        return {}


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


def probability_ratio(outputs: Outputs, batch: Rollout) -> Tensor:
    """[batch, time] ρ = π/π_old, and 1 where there was no action."""
    assert batch.log_prob is not None
    return torch.where(batch.action_mask, outputs.log_prob - batch.log_prob, 0).exp()


def value_loss(value: Tensor, old_value: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """½(V − R)², or the larger of that and the same with V held near the old value. All [batch, time]."""
    error = (value - returns).square()
    if clip is not None:
        held = old_value + (value - old_value).clamp(-clip, clip)
        error = torch.maximum(error, (held - returns).square())
    return error / 2
