"""`rlhf generate`"""

from pathlib import Path

from rlhf.errors import UserError
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.schema import PolicyRecipe
from rlhf.recipe.stages import plan_stages
from rlhf.runs.folder import Run
from rlhf.runs.tables import print_samples


def run(run: str, prompt: list[str], samples: int, max_new_tokens: int | None, seed: int) -> None:
    folder = Run(Path(run))
    if not folder.finished:
        raise UserError(f"{run} is not the folder of a finished run.")
    recipe = plan_stages(load_recipe(folder.path / "recipe.yaml", output=folder.path))[-1]
    if not isinstance(recipe, PolicyRecipe):
        hint = " Use `rlhf score` with it." if recipe.task == "reward" else ""
        raise UserError(f"{run} trained a {recipe.task} model, which writes no text.{hint}")

    from rlhf.tasks.generating import generate

    prompts = [text for text in prompt for _ in range(samples)]
    new_tokens = max_new_tokens or recipe.generation.max_new_tokens
    # The saved tokenizer holds the chat template that the run used, wherever its file is now.
    before, after = (
        generate(model, str(folder.model), recipe, prompts, new_tokens, seed)
        for model in (recipe.model, str(folder.model))
    )
    print_samples(before, after, whole=True)
