"""Checking a stage's inputs before any model loads. Each trainer is imported only when it is needed."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rlhf.core.presets import OwnPart
from rlhf.data.splits import read_decided_pairs, read_examples, read_pairs, read_prompts
from rlhf.errors import UserError
from rlhf.recipe.control import CompatibleRecipe, OffPolicyRecipe, OnPolicyRecipe
from rlhf.recipe.paths import check_model_exists, is_template_source
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, Recipe, RewardRecipe
from rlhf.recipe.supervised import SupervisedRecipe
from rlhf.recipe.unused import unused_keys
from rlhf.reward.functions import reward_functions
from rlhf.runs.group import launched_processes
from rlhf.runs.model_card import run_length
from rlhf.runs.tracking import check_trackers
from rlhf.terminal import note

if TYPE_CHECKING:
    from rlhf.core.algorithms import Algorithm
    from rlhf.tasks.base import Trainer


class Prepared(NamedTuple):
    build: Callable[[], "Trainer"]
    preview: Callable[[Mapping[str, LanguageRecipe]], None]
    """Prints a dry run. It takes the stage that will make each model that does not exist yet."""


def prepare(recipe: Recipe, made_here: Collection[str]) -> Prepared:
    """Read the data and import the user's code. `made_here` names models that earlier stages will make."""
    check_trackers(recipe)
    if recipe.variants:
        note("Only `rlhf compare` runs a recipe's variants. This is the recipe without them.")
    if unused := unused_keys(recipe):
        note(f"This algorithm does not read {', '.join(unused)}.")
    if not isinstance(recipe, LanguageRecipe):
        trainer = _control_trainer(recipe)
        return Prepared(lambda: trainer, lambda _: print(f"{run_length(recipe, trainer.steps)}.\n"))
    # Huge pages made a step on a CPU a tenth faster. torch reads this when it is imported.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if recipe.batch_size < (processes := recipe.processes or launched_processes()):
        raise UserError(f"batch_size is {recipe.batch_size}, too few for {processes} processes.")
    scorers = recipe.scorer_models if isinstance(recipe, PolicyRecipe) else []
    for model in [recipe.model, *scorers]:
        if model not in made_here:
            check_model_exists(model)
    template = recipe.chat.template
    if template is not None and not is_template_source(template) and not Path(template).is_file():
        raise UserError(f"chat.template: there is no file {template}.")
    if isinstance(recipe, PolicyRecipe):
        return _prepare_policy(recipe)
    if isinstance(recipe, SupervisedRecipe):
        return _prepare_supervised(recipe)
    assert isinstance(recipe, RewardRecipe)
    return _prepare_reward(recipe)


def _prepare_reward(recipe: RewardRecipe) -> Prepared:
    pairs = read_pairs(recipe.data)

    def build() -> "Trainer":
        from rlhf.tasks.reward import RewardTrainer

        return RewardTrainer(recipe, pairs)

    def preview(unmade: Mapping[str, LanguageRecipe]) -> None:
        from rlhf.tasks.dry_run import preview_reward

        preview_reward(recipe, pairs, unmade)

    return Prepared(build, preview)


def _prepare_supervised(recipe: SupervisedRecipe) -> Prepared:
    rows = read_decided_pairs(recipe.data) if recipe.task == "dpo" else read_examples(recipe.data)

    def build() -> "Trainer":
        from rlhf.tasks.supervised import SupervisedTrainer

        return SupervisedTrainer(recipe, rows)

    def preview(unmade: Mapping[str, LanguageRecipe]) -> None:
        from rlhf.tasks.dry_run import preview_supervised

        preview_supervised(recipe, rows, unmade)

    return Prepared(build, preview)


def _prepare_policy(recipe: PolicyRecipe) -> Prepared:
    prompts = read_prompts(recipe.data)
    functions = reward_functions(recipe.rewards, prompts.train + prompts.eval)
    judge = recipe.evaluation.judge
    judge_functions = reward_functions([judge] if judge else [], prompts.eval)
    # Building an algorithm loads torch, so only the user's own parts are worth checking this early.
    parts = (recipe.algorithm.advantage, recipe.algorithm.objective)
    algorithm = _algorithm(recipe) if any(isinstance(part, OwnPart) for part in parts) else None

    def build() -> "Trainer":
        from rlhf.tasks.policy import PolicyTrainer

        return PolicyTrainer(recipe, prompts, functions, judge_functions, algorithm or _algorithm(recipe))

    def preview(unmade: Mapping[str, LanguageRecipe]) -> None:
        from rlhf.tasks.dry_run import preview_policy

        preview_policy(recipe, prompts, unmade, (algorithm or _algorithm(recipe)).estimator.uses_critic)

    return Prepared(build, preview)


def _control_trainer(recipe: Recipe) -> "Trainer":
    """It costs no more to build than to check."""
    from rlhf.control.making import find_spec

    assert isinstance(recipe, OnPolicyRecipe | OffPolicyRecipe | CompatibleRecipe)
    if not isinstance(recipe, OnPolicyRecipe) and (recipe.processes or launched_processes()) > 1:
        raise UserError(
            f"{recipe.algorithm.name} runs in one process. Only on-policy algorithms take several."
        )
    spec = find_spec(recipe.env)
    if isinstance(recipe, OnPolicyRecipe):
        from rlhf.tasks.control_on_policy import OnPolicyTrainer

        return OnPolicyTrainer(recipe, spec, _algorithm(recipe))
    from rlhf.tasks.control_replay import ReplayTrainer

    return ReplayTrainer(recipe, spec)


def _algorithm(recipe: PolicyRecipe | OnPolicyRecipe) -> "Algorithm":
    from rlhf.core.algorithms import build_algorithm

    return build_algorithm(recipe.algorithm)
