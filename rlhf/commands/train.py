"""`rlhf train`"""

from rlhf.jobs import train
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.yaml_text import to_yaml


def run(recipe: str, print_config: bool, flags: list[str]) -> None:
    loaded = load_recipe(recipe, parse_flags(flags))
    if print_config:
        print(to_yaml(loaded.model_dump(mode="json")), end="")
    else:
        train(loaded)
