"""Checking a stage's inputs before any model loads. Each trainer is imported only when it is needed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf.core.presets import OwnPart
from rlhf.data.splits import read_pairs, read_prompts
from rlhf.errors import UserError
from rlhf.recipe.control import CompatibleRecipe, OffPolicyRecipe, OnPolicyRecipe
from rlhf.recipe.paths import check_model_exists, is_template_source
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, Recipe, RewardRecipe
from rlhf.recipe.unused import unused_keys
from rlhf.reward.functions import RewardFunction
from rlhf.terminal import note

if TYPE_CHECKING:
    from rlhf.core.algorithms import Algorithm
    from rlhf.tasks.base import Trainer

Builder = Callable[[], "Trainer"]


def prepare(recipe: Recipe, made_here: set[str]) -> Builder:
    """Read the data and import the user's code. `made_here` names models that earlier stages will make."""
    if unused := unused_keys(recipe):
        note(f"This algorithm does not read {', '.join(unused)}.")
    if not isinstance(recipe, LanguageRecipe):
        trainer = _control_trainer(recipe)
        return lambda: trainer
    rewards = recipe.rewards if isinstance(recipe, PolicyRecipe) else []
    for model in [recipe.model, *(name for reward in rewards for name in reward.models)]:
        if model not in made_here:
            check_model_exists(model)
    template = recipe.chat.template
    if template is not None and not is_template_source(template) and not Path(template).is_file():
        raise UserError(f"chat.template: there is no file {template}.")
    if isinstance(recipe, PolicyRecipe):
        return _prepare_policy(recipe)
    assert isinstance(recipe, RewardRecipe)
    return _prepare_reward(recipe)


def _prepare_reward(recipe: RewardRecipe) -> Builder:
    pairs = read_pairs(recipe.data)

    def build() -> "Trainer":
        from rlhf.tasks.reward import RewardTrainer

        return RewardTrainer(recipe, pairs)

    return build


def _prepare_policy(recipe: PolicyRecipe) -> Builder:
    prompts = read_prompts(recipe.data)
    functions = {
        place: RewardFunction(reward, prompts.train + prompts.eval)
        for place, reward in enumerate(recipe.rewards)
        if reward.function is not None
    }
    # Building an algorithm loads torch, so only the user's own parts are worth checking this early.
    parts = (recipe.algorithm.advantage, recipe.algorithm.objective)
    algorithm = _algorithm(recipe) if any(isinstance(part, OwnPart) for part in parts) else None

    def build() -> "Trainer":
        from rlhf.tasks.policy import PolicyTrainer

        return PolicyTrainer(recipe, prompts, functions, algorithm or _algorithm(recipe))

    return build


def _control_trainer(recipe: Recipe) -> "Trainer":
    """It costs no more to build than to check."""
    from rlhf.control.making import find_spec

    assert isinstance(recipe, OnPolicyRecipe | OffPolicyRecipe | CompatibleRecipe)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("task: control runs in one process. Start it with plain `rlhf train`.")
    spec = find_spec(recipe.env)
    if isinstance(recipe, OnPolicyRecipe):
        from rlhf.tasks.control_on_policy import OnPolicyTrainer

        return OnPolicyTrainer(recipe, spec, _algorithm(recipe))
    from rlhf.tasks.control_replay import ReplayTrainer

    return ReplayTrainer(recipe, spec)


def _algorithm(recipe: PolicyRecipe | OnPolicyRecipe) -> "Algorithm":
    from rlhf.core.algorithms import build_algorithm

    return build_algorithm(recipe.algorithm)
