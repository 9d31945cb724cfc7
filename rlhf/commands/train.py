"""`rlhf train`"""

from rlhf.recipe.loading import load_recipe
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.yaml_text import to_yaml


def run(recipe: str, print_config: bool, dry_run: bool, start_from: str | None, flags: list[str]) -> None:
    loaded = load_recipe(recipe, parse_flags(flags) | ({"start_from": start_from} if start_from else {}))
    if print_config:
        print(to_yaml(loaded.model_dump(mode="json")), end="")
        return

    from rlhf import jobs
    from rlhf.runs.group import leave

    if dry_run:
        jobs.dry_run(loaded)
    else:
        jobs.train(loaded)
        leave()
