"""Write docs/recipe-keys.md from the schema. A test fails when the page is out of date."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf.core.settings import PRESETS
from rlhf.recipe.schema import PolicyRecipe, RewardRecipe
from rlhf.recipe.validation import recipe_keys

PAGE = Path(__file__).parents[1] / "docs" / "recipe-keys.md"


def line(key: str, field: FieldInfo) -> str:
    if key.removeprefix("algorithm.") in PRESETS["ppo-clip"] and key.startswith("algorithm."):
        default = "by preset"
    elif field.is_required():
        default = "required"
    else:
        default = "`" + json.dumps(field.get_default(call_default_factory=True)).strip('"') + "`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    return f"| `{key}` | {default} | {field.description}{listed} |"


def page() -> str:
    reward, policy = (
        [line(key, field) for key, field in recipe_keys(recipe) if field.description]
        for recipe in (RewardRecipe, PolicyRecipe)
    )
    tables = {
        "Every task": [row for row in reward if row in policy],
        "`task: reward`": [row for row in reward if row not in policy],
        "`task: policy`": [row for row in policy if row not in reward],
    }
    text = "# Recipe keys\n\nWritten by `scripts/write_recipe_keys.py`. `N` is a place in a list.\n"
    for title, rows in tables.items():
        text += f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n" + "\n".join(rows) + "\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
