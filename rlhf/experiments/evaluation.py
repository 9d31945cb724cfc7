"""`rlhf eval`, from Python or the command line: did the model really improve?"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf import pipeline
from rlhf.data.splits import read_held_out_prompts
from rlhf.errors import UserError
from rlhf.recipe.loading import load_recipe, plain
from rlhf.recipe.overrides import dotted, set_key
from rlhf.recipe.paths import adapter_base, anchor_paths, check_model_exists, is_hub_data, shareable
from rlhf.recipe.schema import EvalRecipe, Recipe
from rlhf.recipe.stages import plan_stages
from rlhf.recipe.validation import checked
from rlhf.rewards.functions import reward_functions
from rlhf.runs.disk import to_json, write_text
from rlhf.runs.folder import Run
from rlhf.terminal import note

if TYPE_CHECKING:
    from rlhf.experiments.generation import Evaluation


ROWS_OF_A_GIVEN_FILE = 2000


def evaluate(
    source: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    data: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """`source` is a finished run, or a language model. A policy run keeps the result, and reports it."""
    rows = {"data.eval": str(data), "data.eval_split": None, "data.max_eval_rows": ROWS_OF_A_GIVEN_FILE}
    changes = {**(rows if data else {}), **(overrides or {}), **keys}
    run = find_run(Path(source))
    if run and (recipe := recipe_of(run)).task in ("reward", "control"):
        return _by_trainer(run, recipe, changes)
    wanted = eval_recipe(source, changes)
    if wanted.data.train is None and wanted.data.eval is None:
        raise UserError(f"{source} is a model and not a run, so give it prompts with --data=FILE.")
    evaluation, held_out = build_evaluation(wanted)

    from rlhf.experiments.statistics import summarise

    result: dict[str, Any] = {
        "prompts": len(evaluation.prompts),
        "samples": wanted.samples,
        "held_out": held_out,
    }
    result |= summarise(*evaluation.measure(), wanted.passing)
    keys = wanted.model_dump(mode="json", exclude_defaults=True, exclude={"model", "against"})
    result["keys"] = dotted(shareable(keys))
    if "against" in changes:
        return result | {"against": shareable(wanted.against)}
    if run:
        _keep(run, result)
    return result


def find_run(path: Path) -> Run | None:
    """The finished run at `path`, or the one whose model that is. None for any other model."""
    for run in (Run(path), *([Run(path.parent)] if path.name == "model" else [])):
        if run.exists and not run.finished:
            raise UserError(f"{run.path} has not finished. The command that started it resumes it.")
        if run.exists:
            return run
    return None


def recipe_of(run: Run) -> Recipe:
    return plan_stages(load_recipe(run.path / "recipe.yaml", output=run.path))[-1]


def eval_recipe(source: str | os.PathLike[str], changes: Mapping[str, Any]) -> EvalRecipe:
    """With a run's own data, rewards and sampling, and set against the model that it started from."""
    given: dict[str, Any] = {"model": str(source), "against": adapter_base(str(source))}
    if run := find_run(Path(source)):
        recipe = recipe_of(run)
        given = eval_keys(recipe) | {"model": str(run.model), "against": getattr(recipe, "model", None)}
        given["chat"]["template"] = None  # The saved tokenizer holds it, wherever its file is now.
    for key, value in changes.items():
        given = set_key(given, key, plain(value))
    anchor_paths(given, lambda path: Path(path).expanduser())
    wanted = checked(EvalRecipe, given, "", "The options are not valid.")
    train = wanted.data.train
    if wanted.data.eval and train and not (Path(train).exists() or is_hub_data(train)):
        return wanted.model_copy(update={"data": wanted.data.model_copy(update={"train": None})})
    return wanted


def eval_keys(recipe: Recipe) -> dict[str, Any]:
    keys = {key: value for key, value in plain(recipe).items() if key in EvalRecipe.model_fields}
    return keys | {"data": {key: value for key, value in keys["data"].items() if key != "max_tokens"}}


def build_evaluation(recipe: EvalRecipe) -> tuple["Evaluation", bool]:
    """Also whether its prompts are held out. Everything is checked before a model loads."""
    for name in filter(None, [recipe.model, recipe.against, *recipe.scorer_models]):
        check_model_exists(name)
    rows = read_held_out_prompts(recipe.data)
    functions = {name: reward_functions(parts, rows.eval) for name, parts in recipe.scorers.items()}

    from rlhf.experiments.generation import Evaluation

    return Evaluation(recipe, rows.eval, functions), rows.held_out


def _keep(run: Run, result: dict[str, Any]) -> None:
    from rlhf.reports.pages import run_page

    try:
        write_text(run.path / "eval.json", to_json(result, indent=2))
        write_text(run.report, run_page(run, run.summary))
    except OSError as error:
        note(f"The result is not kept in {run.path}: {error.strerror}.")
    else:
        note(f"The result is in {run.path / 'eval.json'}, and in {run.report}")


def _by_trainer(run: Run, recipe: Recipe, changes: dict[str, Any]) -> dict[str, Any]:
    """A reward model's or a control policy's own figures. The seed rebuilds the starting model."""
    changes["processes"] = None
    if recipe.task == "reward":
        before = pipeline.trainer(recipe, changes).evaluate()
        tuned = {"model": str(run.model), "lora": None, "start_from": None, "chat.template": None}
        return {"before": before, "after": pipeline.trainer(recipe, changes | tuned).evaluate()}
    if "data.eval" in changes:
        raise UserError(f"{run.path} is a control run, which takes no --data.")
    if "samples" in changes:
        changes["eval_episodes"] = changes.pop("samples")

    from rlhf.control.policy import ControlPolicy
    from rlhf.experiments.statistics import interval
    from rlhf.trainers.control import ControlTrainer

    trainer, result = pipeline.trainer(recipe, changes), {}
    assert isinstance(trainer, ControlTrainer)
    for side, policy in (("before", trainer.policy), ("after", ControlPolicy.load(run.model))):
        trainer.policy = policy
        result[side] = trainer.evaluate()
        if (found := interval(trainer.eval_returns)) and found["low"] is not None:
            result[side]["return_interval"] = [found["low"], found["high"]]
    return result
