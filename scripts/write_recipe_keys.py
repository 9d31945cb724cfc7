"""Write docs/recipe-keys.md from the schema. A test fails when the page is out of date."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf.recipe.control import CompatibleRecipe, OffPolicyRecipe, OnPolicyRecipe
from rlhf.recipe.schema import DpoRecipe, PolicyRecipe, Recipe, RewardRecipe, SftRecipe
from rlhf.recipe.tasks import algorithm_section
from rlhf.recipe.validation import recipe_keys

PAGE = Path(__file__).parents[1] / "docs" / "recipe-keys.md"
LANGUAGE = [RewardRecipe, PolicyRecipe, SftRecipe, DpoRecipe]
CONTROL = [OnPolicyRecipe, OffPolicyRecipe, CompatibleRecipe]
# A key is listed in the first table whose recipes all have it alike.
TABLES = {
    "Every task": [*LANGUAGE, *CONTROL],
    "Every task on language models": LANGUAGE,
    "`task: sft` and `task: dpo`": [SftRecipe, DpoRecipe],
    "`task: sft`": [SftRecipe],
    "`task: dpo`": [DpoRecipe],
    "`task: reward`": [RewardRecipe],
    "`task: policy`, and on-policy algorithms in `task: control`": [PolicyRecipe, OnPolicyRecipe],
    "`task: policy`": [PolicyRecipe],
    "`task: control`": CONTROL,
    "Control with `reinforce`, `a2c`, `ppo-clip` or `ppo-penalty`": [OnPolicyRecipe],
    "Control with a replay buffer": [OffPolicyRecipe, CompatibleRecipe],
    "Control with `ddpg`, `td3` or `sac`": [OffPolicyRecipe],
    "Control with `compatible-dpg`": [CompatibleRecipe],
}


def default(recipe: type[Recipe], key: str, field: FieldInfo) -> str:
    def shown(value: object) -> str:
        return "`" + json.dumps(value).strip('"') + "`"

    section, _, name = key.partition(".")
    presets = algorithm_section(recipe).PRESETS.values() if section == "algorithm" else []
    if values := {shown(preset[name]) for preset in presets if name in preset}:
        return values.pop() if len(values) == 1 else "by preset"
    return "required" if field.is_required() else shown(field.get_default(call_default_factory=True))


def line(recipe: type[Recipe], key: str, field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    return f"| `{key}` | {default(recipe, key, field)} | {field.description}{listed} |"


def page() -> str:
    unlisted = {
        recipe: [
            line(recipe, key, field)
            for key, field in recipe_keys(recipe)
            if field.description and not key.startswith("evaluation.judge.")
        ]
        for recipe in TABLES["Every task"]
    }
    text = "# Recipe keys\n\nWritten by `scripts/write_recipe_keys.py`. `N` is an index in a list.\n"
    for title, recipes in TABLES.items():
        rows = [row for row in unlisted[recipes[0]] if all(row in unlisted[recipe] for recipe in recipes)]
        for recipe in recipes:
            unlisted[recipe] = [row for row in unlisted[recipe] if row not in rows]
        text += f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n" + "\n".join(rows) + "\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
