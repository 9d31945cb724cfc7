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
from rlhf.data.splits import read_prompts
from rlhf.errors import RunFailed, UserError
from rlhf.experiments.evaluation import build_evaluation, eval_keys
from rlhf.experiments.results import ComparisonFolder
from rlhf.experiments.statistics import best_of_n_curve
from rlhf.experiments.variants import CompareOptions
from rlhf.recipe.control import OnPolicyRecipe
from rlhf.recipe.paths import shareable
from rlhf.recipe.schema import EvalRecipe, PolicyRecipe, Recipe
from rlhf.runs.identity import run_identity
from rlhf.terminal import note, silenced
from rlhf.user_code import reference_to

DEFAULT_ROLLOUTS = {"control": 64, "policy": 8}
# By task, the shares of the run at which it pauses.
MEASURED_AT = {"control": (0.02, 0.05, 0.1, 0.25), "policy": (0.25,)}
RAW, LEAVE_ONE_OUT, STANDARDISED = "raw returns", "leave-one-out (RLOO)", "standardised (GRPO), rescaled"


class Baseline(NamedTuple):
    """A measurement to make, and all that its cached result depends on."""

    name: str
    """Its key in comparison.json."""
    recipes: Sequence[Recipe]
    size: int
    measure: Callable[[], Any]


def plan_baselines(variants: Sequence[Recipe], options: CompareOptions) -> list[Baseline]:
    on_policy = [variant for variant in variants if isinstance(variant, PolicyRecipe | OnPolicyRecipe)]
    if not on_policy:
        return []
    base = next((variant for variant in on_policy if variant.algorithm.name == "ppo-clip"), on_policy[0])
    custom = [variant for variant in on_policy if isinstance(variant.algorithm.advantage, CustomSettings)]
    parts = [part for variant in custom if isinstance(part := variant.algorithm.advantage, CustomSettings)]
    rollouts = DEFAULT_ROLLOUTS[base.task] if options.variance_rollouts is None else options.variance_rollouts
    found = []
    if rollouts > 1:
        measure = partial(gradient_variance, base, rollouts, parts)
        found.append(Baseline("gradient_variance", [base, *custom], rollouts, measure))
    if isinstance(base, PolicyRecipe) and (n := options.best_of) > 1:
        found.append(Baseline("best_of_n", [base], n, partial(_best_of_n, base, n)))
    return found


def measure_baselines(baselines: Sequence[Baseline], folder: ComparisonFolder) -> dict[str, Any]:
    """By their names. One that fails is left out, with a note."""
    found = {}
    for name, recipes, size, measure in baselines:
        try:
            identity = [*map(run_identity, recipes), size]
            found[name] = folder.cached(name, identity, partial(_quietly, name, measure))
        except (UserError, RunFailed) as error:
            note(f"The report goes without it. {error}")
    return found


def _quietly(name: str, measure: Callable[[], Any]) -> Any:
    from rlhf.trainers.base import explained_failures

    note(f"Measuring {name.replace('_', ' ')}.")
    with silenced(), explained_failures():
        return measure()


def _best_of_n(recipe: PolicyRecipe, n: int) -> list[dict[str, Any]]:
    """From the starting model, on the evaluation prompts."""
    wanted = EvalRecipe.model_validate(eval_keys(recipe) | {"samples": n})
    evaluation = build_evaluation(wanted, read_prompts(recipe.data).eval)
    return best_of_n_curve(evaluation.measure()[1])


class Noise(NamedTuple):
    """The size of a gradient estimator's noise and signal."""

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
    while True:
        optimizer.clear_gradients()
        for rows in policy.split(rollout, Needs()):
            batch = rollout[rows]
            gains = weighted(policy(batch, Needs()).log_prob, batch.action_mask) * advantages[rows]
            optimizer.backward(gains.sum() / len(rollout))
        gradient, scale = optimizer.take_gradient(), optimizer.loss_scale
        if scale is None or gradient.isfinite().all() or not scale.back_off():
            return gradient


def _square(values: Tensor) -> float:
    return float(values.square().sum())


def gradient_variance(
    recipe: PolicyRecipe | OnPolicyRecipe, rollouts: int, custom_parts: list[CustomSettings]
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
            for name, estimator in _estimators(recipe, custom_parts).items()
        }
        found = {name: {"variance": noise.variance, "signal": noise.signal} for name, noise in noises.items()}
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
    recipe: PolicyRecipe | OnPolicyRecipe, custom_parts: list[CustomSettings]
) -> dict[str, Estimator]:
    gamma = recipe.algorithm.gamma
    found: dict[str, Estimator] = {
        RAW: MonteCarlo(gamma, "none"),
        "minus the batch's mean": MonteCarlo(gamma, "mean"),
        "minus a learned baseline": MonteCarlo(gamma, "learned"),
    }
    for gae_lambda in sorted({recipe.algorithm.gae_lambda, 0.95, 0.5, 0} - {1}, reverse=True):
        found[f"GAE, λ = {gae_lambda:g}"] = GAE(gamma, gae_lambda)
    if isinstance(recipe, PolicyRecipe):
        found |= {LEAVE_ONE_OUT: LeaveOneOut(gamma), STANDARDISED: Standardised(gamma)}
    for part in custom_parts:
        settings = ", ".join(f"{key}={value}" for key, value in shareable(part.args, "args").items())
        found[f"{reference_to(part.use).rpartition(':')[2]}({settings})"] = CustomEstimator(part)
    return found
