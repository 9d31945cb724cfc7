"""Which recipe class a task and an algorithm call for, and which keys that algorithm reads."""

from functools import reduce
from typing import Any

from rlhf.core.presets import CustomSettings, OnPolicySettings, PresetSettings
from rlhf.core.settings import Settings
from rlhf.errors import UserError, did_you_mean
from rlhf.recipe.control import CompatibleRecipe, OffPolicyRecipe, OffPolicySettings, OnPolicyRecipe
from rlhf.recipe.schema import DpoRecipe, PolicyRecipe, Recipe, RewardRecipe, SftRecipe

# A task's first class is the one for a recipe that names no algorithm.
TASKS: dict[str, list[type[Recipe]]] = {
    "sft": [SftRecipe],
    "reward": [RewardRecipe],
    "dpo": [DpoRecipe],
    "policy": [PolicyRecipe],
    "control": [OnPolicyRecipe, OffPolicyRecipe, CompatibleRecipe],
}


def algorithm_section(recipe: type[Recipe]) -> type[PresetSettings]:
    section: Any = recipe.model_fields["algorithm"].annotation
    return section


def algorithms(task: str) -> dict[str, type[Recipe]]:
    """The recipe class for each algorithm that suits `task`."""
    recipes = [recipe for recipe in TASKS.get(task, []) if "algorithm" in recipe.model_fields]
    return {name: recipe for recipe in recipes for name in algorithm_section(recipe).PRESETS}


def recipe_class(given: dict[str, Any], prefix: str) -> type[Recipe]:
    task, section = given.get("task"), given.get("algorithm")
    if not isinstance(task, str) or task not in TASKS:
        found = "is missing" if task is None else f"is {task!r}"
        raise UserError(f"The recipe's {prefix}task {found}. It must be one of {', '.join(TASKS)}.")
    suited = algorithms(task)
    if not (suited and isinstance(section, dict) and "name" in section):
        return TASKS[task][0]
    name = str(section["name"])
    if name in suited:
        return suited[name]
    choices = f"For task: {task}, use one of {', '.join(suited)}."
    if name in algorithms("control"):
        raise UserError(f"{prefix}algorithm.name: {name} needs continuous actions, not tokens. {choices}")
    if name in algorithms("policy"):
        raise UserError(f"{prefix}algorithm.name: {name} needs groups of completions of a prompt. {choices}")
    raise UserError(f"{prefix}algorithm.name: there is no {name!r}.{did_you_mean(name, suited)} {choices}")


def unused_keys(recipe: Recipe) -> list[str]:
    algorithm = getattr(recipe, "algorithm", None)
    if isinstance(algorithm, OnPolicySettings):
        read = {
            "gamma": not isinstance(algorithm.advantage, CustomSettings),
            "gae_lambda": algorithm.advantage == "gae",
            "baseline": algorithm.advantage == "monte-carlo",
            "clip": algorithm.objective == "clip",
            "clip_high": algorithm.objective == "clip",
            "trust_region": algorithm.objective == "penalty",
        }
    elif isinstance(algorithm, OffPolicySettings):
        read = {
            "exploration": not algorithm.stochastic,
            "temperature": algorithm.stochastic,
            "temperature.final": algorithm.temperature.mode == "annealed",
            "temperature.target_entropy": algorithm.temperature.mode == "learned",
        }
    else:
        return []
    return [
        f"algorithm.{key}" for key, is_read in read.items() if not is_read and _was_changed(algorithm, key)
    ]


def _was_changed(settings: Settings, key: str) -> bool:
    *sections, name = key.split(".")
    section = reduce(getattr, sections, settings)
    return getattr(section, name) != type(section).model_fields[name].default
