"""The README.md that is saved with a model. It names no local path, since models get shared."""

from pathlib import Path
from typing import Any

from rlhf.recipe.schema import PolicyRecipe, Recipe
from rlhf.recipe.yaml_text import to_yaml
from rlhf.runs.tables import headline_rows


def model_card(recipe: Recipe, summary: dict[str, Any]) -> str:
    is_local = Path(recipe.model).is_absolute()
    base = "a local model" if is_local else f"`{recipe.model}`"
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["rlhf"]}
    if not is_local:
        header["base_model"] = recipe.model
    if isinstance(recipe, PolicyRecipe):
        header["pipeline_tag"] = "text-generation"
        about = f"A language model tuned from {base} with {recipe.algorithm.name}"
        use = "Open it with `AutoModelForCausalLM`."
    else:
        header["pipeline_tag"] = "text-classification"
        about = f"A reward model trained from {base} on preference pairs"
        use = "Open it with `AutoModelForSequenceClassification`. Its one logit is the score."
    heading, *rows = headline_rows(summary["eval"]["before"], summary["eval"]["after"])
    table = "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * 3, *rows])
    length = f"for {summary['steps']} steps of {recipe.batch_size}"
    return f"---\n{to_yaml(header)}---\n\n{about}, {length}.\n{use}\n\n{table}\n"
