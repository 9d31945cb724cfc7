"""A recipe with stages, as the plain recipes that run one after another."""

from collections.abc import Callable
from pathlib import Path

from rlhf.errors import UserError, did_you_mean
from rlhf.recipe.paths import STAGE
from rlhf.recipe.rewards import RewardSettings
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, Recipe


def plan_stages(recipe: Recipe) -> list[Recipe]:
    """Each stage and then the recipe itself, with its own `output`, and `stage:NAME` turned into a folder."""
    made: dict[str, str] = {}

    def folder(model: str) -> str:
        if not model.startswith(STAGE):
            return model
        name = model.removeprefix(STAGE)
        if name not in made:
            raise UserError(f"{model} names no earlier stage.{did_you_mean(name, made)}")
        return made[name]

    plan = []
    for name, stage in recipe.stages.items():
        output = Path(str(recipe.output), "stages", name)
        changes = {"output": str(output), "processes": recipe.processes}
        plan.append(with_models(stage, folder).model_copy(update=changes))
        made[name] = str(output / "model")
    return [*plan, with_models(recipe, folder).model_copy(update={"stages": {}})]


def with_models[AnyRecipe: Recipe](recipe: AnyRecipe, rename: Callable[[str], str]) -> AnyRecipe:
    def renamed(part: RewardSettings) -> RewardSettings:
        ensemble = part.ensemble and list(map(rename, part.ensemble))
        return part.model_copy(update={"model": part.model and rename(part.model), "ensemble": ensemble})

    changes: dict[str, object] = {}
    if isinstance(recipe, LanguageRecipe):
        changes["model"] = rename(recipe.model)
    if isinstance(recipe, PolicyRecipe):
        changes["rewards"] = list(map(renamed, recipe.rewards))
        if judge := recipe.evaluation.judge:
            changes["evaluation"] = recipe.evaluation.model_copy(update={"judge": renamed(judge)})
    return recipe.model_copy(update=changes)
