"""The README.md of a saved model. It has no local path and no argument's value, since models get shared."""

import os
import re
from pathlib import Path
from textwrap import indent
from typing import Any

from rlhf.errors import UserError
from rlhf.recipe.control import ControlRecipe
from rlhf.recipe.paths import shareable
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, Recipe
from rlhf.recipe.stored import HOW_TO_RUN
from rlhf.recipe.yaml_text import to_yaml
from rlhf.reports.tables import headline_rows, remarks
from rlhf.terminal import note

_RECIPE_SECTION = re.compile(r"## Recipe\n\nKeys at their defaults are left out\.\n(\n*    .*\n)+")
_VALUES = re.compile(r"^    ( *(env_)?args:|.*\}\)['\"]?)$", re.MULTILINE)
_FEEDBACK = {"pairs": "preference pairs", "thumbs": "thumbs up and down", "ratings": "ratings"}


def run_length(recipe: Recipe, steps: int) -> str:
    if isinstance(recipe, LanguageRecipe):
        return (
            f"{steps:,} step{'s' * (steps != 1)} of {'up to ' * (recipe.task == 'reward')}{recipe.batch_size}"
        )
    return f"{steps:,} environment steps"


def model_card(recipe: Recipe, summary: dict[str, Any]) -> str:
    header, about, use = _describe(recipe, summary["eval"]["after"].get("feedback", "pairs"))
    heading, *rows = headline_rows(summary["eval"]["before"], summary["eval"]["after"])
    table = "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * 3, *rows])
    table += "".join(f"\n\n- {remark}" for remark in remarks(summary))
    length = run_length(recipe, summary["steps"])
    return (
        f"---\n{to_yaml(header)}---\n\n{about}, for {length}.\n{use}\n\n{table}\n\n{_recipe_section(recipe)}"
    )


def remove_argument_values(card: Path, recipe: Recipe) -> None:
    """A card of format 1 shows bound values and numeric arguments. The rest of it may be the user's text."""
    old, times = card.read_text("utf-8", "surrogateescape"), card.stat()
    new = _RECIPE_SECTION.sub(lambda _: _recipe_section(recipe), old)
    if _VALUES.search(new.replace(_recipe_section(recipe), "")):
        raise UserError(f"{card} may show a key, in `args` or after a function's name. Delete those lines.")
    if new != old:
        card.write_text(new, "utf-8", "surrogateescape")
        os.utime(card, ns=(times.st_atime_ns, times.st_mtime_ns))  # A later time marks the user's edit.
        note(f"{card} now shows no values of arguments.")


def _recipe_section(recipe: Recipe) -> str:
    keys = recipe.model_dump(mode="json", exclude_defaults=True, exclude={*HOW_TO_RUN, "stages"})
    # Indented, since a fence could be closed by text in the recipe.
    text = indent(to_yaml(shareable(keys, keep_numbers=False)), "    ")
    return f"## Recipe\n\nKeys at their defaults are left out.\n\n{text}"


def _describe(recipe: Recipe, feedback: str) -> tuple[dict[str, Any], str, str]:
    """The card's header, what the model is, and how to open it."""
    if isinstance(recipe, ControlRecipe):
        about = f"A policy for `{recipe.env.rpartition(':')[2]}`, trained with {recipe.algorithm.name}"
        return {"pipeline_tag": "reinforcement-learning"}, about, "Open it with `rlhf.ControlPolicy.load`."
    assert isinstance(recipe, LanguageRecipe)
    is_local = Path(recipe.model).is_absolute()
    base = "a local model" if is_local else f"`{recipe.model}`"
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["rlhf"]}
    if not is_local:
        header["base_model"] = recipe.model
    if recipe.task != "reward":
        method = recipe.algorithm.name if isinstance(recipe, PolicyRecipe) else recipe.task.upper()
        about = f"A language model tuned from {base} with {method}"
        return header | {"pipeline_tag": "text-generation"}, about, "Open it with `AutoModelForCausalLM`."
    about = f"A reward model trained from {base} on {_FEEDBACK[feedback]}"
    use = "Open it with `AutoModelForSequenceClassification`. Its one logit is the score."
    return header | {"pipeline_tag": "text-classification"}, about, use
