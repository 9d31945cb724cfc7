"""The gradient variance of each estimator, along one run."""

from statistics import fmean
from typing import Any

from rlhf import jobs
from rlhf.core.advantages import GAE, Estimator, LeaveOneOut, MonteCarlo, Standardised
from rlhf.core.own_parts import OwnEstimator
from rlhf.core.presets import OwnPart
from rlhf.core.variance import gradient_noise
from rlhf.recipe.control import OnPolicyRecipe
from rlhf.recipe.paths import shareable
from rlhf.recipe.schema import PolicyRecipe
from rlhf.user_code import reference_to

# By task, the shares of the run at which it pauses.
MEASURED_AT = {"control": (0.02, 0.05, 0.1, 0.25), "policy": (0.25,)}
RAW, LEAVE_ONE_OUT, STANDARDISED = "raw returns", "leave-one-out (RLOO)", "standardised (GRPO), rescaled"


def gradient_variance(
    recipe: PolicyRecipe | OnPolicyRecipe, rollouts: int, own_parts: list[OwnPart]
) -> list[dict[str, Any]]:
    """Along a run of PPO-Clip, which trains the critic that some estimators need."""
    changes: dict[str, Any] = {"algorithm.name": "ppo-clip", "algorithm.advantage": "gae", "processes": None}
    if isinstance(recipe, PolicyRecipe):
        changes["evaluation"] = {"judge": None, "stop_on": []}
    trainer: Any = jobs.trainer(recipe, changes)
    learner, points = trainer.learner, []
    for share in MEASURED_AT[recipe.task]:
        if trainer.steps_done >= share * trainer.steps:  # One rollout has passed two of them.
            continue
        while trainer.steps_done < share * trainer.steps:
            trainer.step()
        probes = list(map(trainer.probe, range(rollouts)))
        noises = {
            name: gradient_noise(learner.policy, learner.weights, estimator, probes)
            for name, estimator in _estimators(recipe, own_parts).items()
        }
        found = {name: {"variance": own.variance, "signal": own.signal} for name, own in noises.items()}
        if STANDARDISED in noises and (scale := noises[STANDARDISED].scale):
            # Its advantages have no unit, so they are brought to the size of leave-one-out's.
            factor = noises[LEAVE_ONE_OUT].scale / scale
            found[STANDARDISED] = {key: value * factor for key, value in found[STANDARDISED].items()}
        length = fmean(float(probe.action_mask.sum()) / len(probe) for probe in probes)
        points.append(
            {"step": trainer.steps_done, "length": length, "rollouts": rollouts, "estimators": found}
        )
    return points


def _estimators(recipe: PolicyRecipe | OnPolicyRecipe, own_parts: list[OwnPart]) -> dict[str, Estimator]:
    gamma = recipe.algorithm.gamma
    found: dict[str, Estimator] = {
        RAW: MonteCarlo(gamma, "none"),
        "less the batch's mean": MonteCarlo(gamma, "mean"),
        "less a learned baseline": MonteCarlo(gamma, "learned"),
    }
    for gae_lambda in sorted({recipe.algorithm.gae_lambda, 0.95, 0.5, 0} - {1}, reverse=True):
        found[f"GAE, λ = {gae_lambda:g}"] = GAE(gamma, gae_lambda)
    if isinstance(recipe, PolicyRecipe):
        found |= {LEAVE_ONE_OUT: LeaveOneOut(gamma), STANDARDISED: Standardised(gamma)}
    for part in own_parts:
        settings = ", ".join(f"{key}={value}" for key, value in shareable(part.args, "args").items())
        found[f"{reference_to(part.use).rpartition(':')[2]}({settings})"] = OwnEstimator(part)
    return found
