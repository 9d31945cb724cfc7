"""`rlhf generate`"""

from pathlib import Path

from rlhf.errors import UserError
from rlhf.evaluating import eval_recipe, find_run
from rlhf.runs.tables import print_samples


def run(run: str, prompt: list[str], samples: int, max_new_tokens: int | None, seed: int) -> None:
    if (folder := find_run(Path(run))) is None:
        raise UserError(f"{run} is not the folder of a finished run.")
    if (task := folder.identity["task"]) in ("reward", "control"):
        hint = " Use `rlhf score` with it." if task == "reward" else ""
        raise UserError(f"{run} trained a {task} model, which writes no text.{hint}")
    recipe = eval_recipe(
        run, {"seed": seed} | ({"generation.max_new_tokens": max_new_tokens} if max_new_tokens else {})
    )

    from rlhf.tasks.generating import generate

    prompts = [text for text in prompt for _ in range(samples)]
    before, after = (generate(str(model), recipe, prompts) for model in (recipe.against, recipe.model))
    print_samples(before, after, whole=True)
