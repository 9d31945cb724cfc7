"""A recipe with stages, as the plain recipes that run one after another."""

from pathlib import Path

from rlhf.errors import UserError, did_you_mean
from rlhf.recipe.paths import STAGE
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, Recipe


def plan_stages(recipe: Recipe) -> list[Recipe]:
    """Each stage and then the recipe itself, with its own `output`, and `stage:NAME` turned into a folder."""
    made: dict[str, str] = {}
    plan = []
    for name, stage in recipe.stages.items():
        output = Path(str(recipe.output), "stages", name)
        plan.append(_with_models(stage, made).model_copy(update={"output": str(output)}))
        made[name] = str(output / "model")
    return [*plan, _with_models(recipe, made).model_copy(update={"stages": {}})]


def _with_models(recipe: Recipe, made: dict[str, str]) -> Recipe:
    def folder(model: str | None) -> str | None:
        if model is None or not model.startswith(STAGE):
            return model
        name = model.removeprefix(STAGE)
        if name not in made:
            raise UserError(f"{model} names no earlier stage.{did_you_mean(name, made)}")
        return made[name]

    changes: dict[str, object] = {}
    if isinstance(recipe, LanguageRecipe):
        changes["model"] = folder(recipe.model)
    if isinstance(recipe, PolicyRecipe):
        changes["rewards"] = [
            part.model_copy(
                update={
                    "model": folder(part.model),
                    "ensemble": part.ensemble and list(map(folder, part.ensemble)),
                }
            )
            for part in recipe.rewards
        ]
    return recipe.model_copy(update=changes)
