"""What a comparison measures beside its runs: gradient variance, and best-of-n sampling."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf import pipeline
from rlhf.core.advantages import GAE, Estimator, LeaveOneOut, MonteCarlo, Standardised
from rlhf.core.algorithms import CustomEstimator
from rlhf.core.optimizer import Optimizer
from rlhf.core.policy import Needs, Policy
from rlhf.core.presets import CustomSettings
from rlhf.core.rollout import Rollout
from rlhf.core.statistics import weighted
from rlhf.errors import RunFailed, UserError
from rlhf.experiments.evaluation import build_evaluation, eval_keys
from rlhf.experiments.folder import ComparisonFolder
from rlhf.experiments.statistics import best_of_n_curve
from rlhf.experiments.variants import CompareOptions
from rlhf.recipe.control import OnPolicyRecipe
from rlhf.recipe.paths import shareable
from rlhf.recipe.schema import EvalRecipe, PolicyRecipe, Recipe
from rlhf.runs.identity import run_identity
from rlhf.terminal import note, silenced
from rlhf.user_code import reference_to

USUAL_ROLLOUTS = {"control": 64, "policy": 8}

# By task, the shares of the run at which it pauses.
MEASURED_AT = {"control": (0.02, 0.05, 0.1, 0.25), "policy": (0.25,)}
RAW, LEAVE_ONE_OUT, STANDARDISED = "raw returns", "leave-one-out (RLOO)", "standardised (GRPO), rescaled"


def measure_baselines(
    arms: Sequence[Recipe], options: CompareOptions, folder: ComparisonFolder
) -> dict[str, Any]:
    """By their keys in comparison.json. One that fails is left out, with a note."""
    on_policy = [arm for arm in arms if isinstance(arm, PolicyRecipe | OnPolicyRecipe)]
    if not on_policy:
        return {}

    arm = next((arm for arm in on_policy if arm.algorithm.name == "ppo-clip"), on_policy[0])
    with_own = [other for other in on_policy if isinstance(other.algorithm.advantage, CustomSettings)]
    parts = [part for other in with_own if isinstance(part := other.algorithm.advantage, CustomSettings)]
    rollouts = USUAL_ROLLOUTS[arm.task] if options.variance_rollouts is None else options.variance_rollouts
    found = {}

    def add(name: str, depends_on: Sequence[Recipe], size: int, measure: Callable[[], Any]) -> None:
        try:
            identity = [*map(run_identity, depends_on), size]
            found[name] = folder.remembered(name, identity, partial(_quietly, name, measure))
        except (UserError, RunFailed) as error:
            note(f"The report goes without it. {error}")

    if rollouts > 1:
        add("gradient_variance", [arm, *with_own], rollouts, partial(gradient_variance, arm, rollouts, parts))
    if isinstance(arm, PolicyRecipe) and options.best_of > 1:
        add("best_of_n", [arm], options.best_of, partial(_best_of_n, arm, options.best_of))
    return found


def _quietly(name: str, measure: Callable[[], Any]) -> Any:
    from rlhf.trainers.base import explained_failures

    note(f"Measuring {name.replace('_', ' ')}.")
    with silenced(), explained_failures():
        return measure()


def _best_of_n(recipe: PolicyRecipe, most: int) -> list[dict[str, Any]]:
    """From the starting model, on the held-out prompts."""
    evaluation, _ = build_evaluation(EvalRecipe.model_validate(eval_keys(recipe) | {"samples": most}))
    return best_of_n_curve(evaluation.sides()[1])


class Noise(NamedTuple):
    variance: float
    """E‖g − E g‖² for one rollout's gradient g."""
    signal: float
    """‖E g‖², estimated without bias. With few rollouts it can come out below 0."""
    scale: float
    """The mean square of the advantages."""


def gradient_noise(
    policy: Policy, optimizer: Optimizer, estimator: Estimator, rollouts: Sequence[Rollout]
) -> Noise:
    """For g = ∇ Σ A·log π / episodes, with no whitening or clipping. It takes two or more rollouts."""
    count, gradient_sum, squares, scale = len(rollouts), torch.zeros(()), 0.0, 0.0
    for rollout in rollouts:
        with torch.no_grad():
            advantages = weighted(estimator(rollout).advantages, rollout.action_weights)
        gradient = _gradient(policy, optimizer, rollout, advantages)
        gradient_sum = gradient + gradient_sum
        squares += _square(gradient)
        scale += _square(advantages) / max(float(rollout.action_weights.sum()), 1) / count
    variance = max(squares - _square(gradient_sum) / count, 0) / (count - 1)
    return Noise(variance, _square(gradient_sum) / count**2 - variance / count, scale)


def _gradient(policy: Policy, optimizer: Optimizer, rollout: Rollout, advantages: Tensor) -> Tensor:
    """[weights] for `advantages` [batch, time]."""
    optimizer.clear_gradients()
    for rows in policy.split(rollout, Needs()):
        batch = rollout[rows]
        gains = weighted(policy(batch, Needs()).log_prob, batch.action_mask) * advantages[rows]
        (gains.sum() / len(rollout)).backward()
    return optimizer.take_gradient()


def _square(cells: Tensor) -> float:
    return float(cells.square().sum())


def gradient_variance(
    recipe: PolicyRecipe | OnPolicyRecipe, rollouts: int, own_parts: list[CustomSettings]
) -> list[dict[str, Any]]:
    """Along a run of PPO-Clip, which trains the critic that some estimators need."""
    changes: dict[str, Any] = {"algorithm.name": "ppo-clip", "algorithm.advantage": "gae", "processes": None}
    if isinstance(recipe, PolicyRecipe):
        changes["evaluation"] = {"judge": None, "stop_on": []}
    trainer: Any = pipeline.trainer(recipe, changes)
    learner, points = trainer.learner, []
    for share in MEASURED_AT[recipe.task]:
        if trainer.steps_done >= share * trainer.steps:  # One rollout has passed two of them.
            continue
        while trainer.steps_done < share * trainer.steps:
            trainer.step()
        probes = list(map(trainer.probe, range(rollouts)))
        noises = {
            name: gradient_noise(learner.policy, learner.optimizer, estimator, probes)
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


def _estimators(
    recipe: PolicyRecipe | OnPolicyRecipe, own_parts: list[CustomSettings]
) -> dict[str, Estimator]:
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
        found[f"{reference_to(part.use).rpartition(':')[2]}({settings})"] = CustomEstimator(part)
    return found
