"""From a recipe's names to the objects that the learner runs."""

from collections.abc import Callable
from dataclasses import dataclass

from rlhf.core.advantages import GAE, Estimator, LeaveOneOut, MonteCarlo, Standardised
from rlhf.core.kl import Leash, TrustRegion
from rlhf.core.objectives import ClippedRatio, Objective, PenalisedRatio, ScoreFunction
from rlhf.core.own_parts import OwnEstimator, OwnObjective
from rlhf.core.presets import OnPolicySettings, OwnPart
from rlhf.core.settings import LeashSettings

ESTIMATORS: dict[str, Callable[[OnPolicySettings], Estimator]] = {
    "gae": lambda given: GAE(given.gamma, given.gae_lambda),
    "monte-carlo": lambda given: MonteCarlo(given.gamma, given.baseline),
    "leave-one-out": lambda given: LeaveOneOut(given.gamma),
    "standardised": lambda given: Standardised(given.gamma),
}

OBJECTIVES: dict[str, Callable[[OnPolicySettings], Objective]] = {
    "score": lambda given: ScoreFunction(),
    "clip": lambda given: ClippedRatio(given.clip, given.clip_high or given.clip),
    "penalty": lambda given: PenalisedRatio(
        TrustRegion(given.trust_region.coefficient, given.trust_region.target), given.trust_region.direction
    ),
}


@dataclass(frozen=True)
class Algorithm:
    estimator: Estimator
    objective: Objective
    settings: OnPolicySettings


def build_algorithm(settings: OnPolicySettings) -> Algorithm:
    advantage, objective = settings.advantage, settings.objective
    return Algorithm(
        OwnEstimator(advantage) if isinstance(advantage, OwnPart) else ESTIMATORS[advantage](settings),
        OwnObjective(objective) if isinstance(objective, OwnPart) else OBJECTIVES[objective](settings),
        settings,
    )


def build_leash(settings: LeashSettings, steps: int, in_loss: bool) -> Leash | None:
    if settings.coefficient == 0:
        return None
    return Leash(settings.coefficient, settings.target, settings.horizon or max(steps / 20, 2), in_loss)
