"""From a recipe's names to the objects that the learner runs."""

from collections.abc import Callable

from rlhf.core.advantages import GAE, Estimator
from rlhf.core.kl import Leash, TrustRegion
from rlhf.core.objectives import ClippedRatio, Objective, PenalisedRatio
from rlhf.core.settings import AlgorithmSettings, LeashSettings

ESTIMATORS: dict[str, Callable[[AlgorithmSettings], Estimator]] = {
    "gae": lambda given: GAE(given.gamma, given.gae_lambda),
}

OBJECTIVES: dict[str, Callable[[AlgorithmSettings], Objective]] = {
    "clip": lambda given: ClippedRatio(given.clip, given.clip_high or given.clip),
    "penalty": lambda given: PenalisedRatio(
        TrustRegion(given.trust_region.coefficient, given.trust_region.target), given.trust_region.direction
    ),
}


def build_leash(settings: LeashSettings, steps: int) -> Leash | None:
    if settings.coefficient == 0:
        return None
    return Leash(settings.coefficient, settings.target, settings.horizon or max(steps / 20, 2))
