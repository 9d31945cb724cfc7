"""What a comparison measures beside its runs: gradient variance, and best-of-n sampling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlhf.analysis.evaluation import best_of_n_curve
from rlhf.core.presets import OwnPart
from rlhf.errors import RunFailed, UserError
from rlhf.evaluating import build_evaluation, eval_keys
from rlhf.grid.folder import ComparisonFolder
from rlhf.grid.options import CompareOptions
from rlhf.recipe.control import OnPolicyRecipe
from rlhf.recipe.evaluating import EvalRecipe
from rlhf.recipe.schema import PolicyRecipe, Recipe
from rlhf.runs.identity import run_identity
from rlhf.terminal import note, silenced

USUAL_ROLLOUTS = {"control": 64, "policy": 8}


def measure_baselines(
    arms: Sequence[Recipe], options: CompareOptions, folder: ComparisonFolder
) -> dict[str, Any]:
    """By their keys in comparison.json. One that fails is left out, with a note."""
    on_policy = [arm for arm in arms if isinstance(arm, PolicyRecipe | OnPolicyRecipe)]
    if not on_policy:
        return {}
    from rlhf.grid.variance import gradient_variance

    arm = next((arm for arm in on_policy if arm.algorithm.name == "ppo-clip"), on_policy[0])
    with_own = [other for other in on_policy if isinstance(other.algorithm.advantage, OwnPart)]
    parts = [part for other in with_own if isinstance(part := other.algorithm.advantage, OwnPart)]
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
    from rlhf.tasks.failures import explained_failures

    note(f"Measuring {name.replace('_', ' ')}.")
    with silenced(), explained_failures():
        return measure()


def _best_of_n(recipe: PolicyRecipe, most: int) -> list[dict[str, Any]]:
    """From the starting model, on the held-out prompts."""
    evaluation, _ = build_evaluation(EvalRecipe.model_validate(eval_keys(recipe) | {"samples": most}))
    return best_of_n_curve(evaluation.sides()[1])
