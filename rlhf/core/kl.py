"""The two things called "adaptive KL": PPO-Penalty's trust region, and the KL penalty to a reference."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from rlhf.core.rollout import Rollout
from rlhf.core.state import State
from rlhf.core.statistics import weighted


@dataclass
class AdaptiveCoefficient:
    """The weight β of a KL term, which a controller adapts as the run goes on."""

    coefficient: float

    def state_dict(self) -> State:
        return {"coefficient": self.coefficient}

    def load_state_dict(self, state: State) -> None:
        self.coefficient = state["coefficient"]


@dataclass
class TrustRegion(AdaptiveCoefficient):
    """Steers the KL that one rollout's updates cover, in nats an action (Schulman et al. 2017)."""

    target: float

    def adapt(self, update_kl: float) -> None:
        if update_kl < self.target / 1.5:
            self.coefficient = max(self.coefficient / 2, 1e-4)
        elif update_kl > self.target * 1.5:
            self.coefficient = min(self.coefficient * 2, 1e4)

    def damping(self, advantage_variance: float) -> float:
        """A factor on the learning rate, since Adam's steps do not shrink as β grows.

        The penalised objective peaks at a KL of at most Var(A)/2β². Once β puts that inside the target, any
        excess is the optimizer's overshoot, and from there each doubling of β halves a step's KL.
        """
        enough = math.sqrt(advantage_variance / (2 * self.target))
        return min(1.0, math.sqrt(enough / self.coefficient))


@dataclass
class KLPenalty(AdaptiveCoefficient):
    """Steers the KL from the reference policy, in nats an episode (Ziegler et al. 2019)."""

    target: float | None
    horizon: float
    """In steps."""
    in_loss: bool = False
    """Whether the learner uses `loss` in place of `penalise`."""

    def penalise(self, rollout: Rollout) -> Rollout:
        """Each action's reward loses β·log(π/π_ref)."""
        return replace(rollout, rewards=rollout.rewards - self.coefficient * log_ratio(rollout))

    def loss(self, log_prob: Tensor, ratio: Tensor, batch: Rollout) -> Tensor:
        """β·KL(π ‖ π_ref) in each state, in expectation, and so is its gradient. All are [batch, time]."""
        assert batch.reference_log_prob is not None
        distance = weighted(log_prob - batch.reference_log_prob, batch.action_mask)
        return self.coefficient * (ratio * distance - ratio + 1)

    def adapt(self, reference_kl: float) -> None:
        if self.target is not None:
            error = min(max(reference_kl / self.target - 1, -0.2), 0.2)
            self.coefficient *= 1 + error / self.horizon


def log_ratio(rollout: Rollout) -> Tensor:
    """[batch, time] log(π/π_ref) of each action, and 0 elsewhere."""
    assert rollout.reference_log_prob is not None
    return weighted(rollout.sampler_log_prob - rollout.reference_log_prob, rollout.action_mask)
