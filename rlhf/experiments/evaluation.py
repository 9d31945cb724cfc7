"""`rlhf eval`: a finished run or a model, measured on rows that it has not been trained on."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf import pipeline
from rlhf.data.rows import Prompt, PromptRow, as_messages, prompt_only
from rlhf.data.splits import (
    Splits,
    read_held_out_prompts,
    read_pairs,
)
from rlhf.errors import UserError
from rlhf.experiments.lineage import lineage, original_splits, recipe_of, run_at
from rlhf.experiments.statistics import interval, summarise
from rlhf.hub import pin_revisions
from rlhf.recipe.data import DataSettings, PromptDataSettings
from rlhf.recipe.loading import load_recipe, plain
from rlhf.recipe.overrides import dotted, set_key
from rlhf.recipe.paths import adapter_base, anchor_paths, check_model_exists, shareable
from rlhf.recipe.run_date import run_date
from rlhf.recipe.schema import EvalRecipe, Recipe, RewardRecipe
from rlhf.recipe.validation import checked
from rlhf.reports.pages import run_page
from rlhf.reports.tables import caveats
from rlhf.rewards.functions import reward_functions
from rlhf.runs.disk import to_json, write_text
from rlhf.runs.folder import Run
from rlhf.terminal import note, silenced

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
    if run and not run.finished:
        note(f"{run.path} is being extended, so this is its model of step {run.summary['steps']:,}.")
    if run and run.identity["task"] == "control":
        return _evaluate_control(run, changes)
    with run_date(run.date if run else None):
        if run and run.identity["task"] == "reward":
            return _evaluate_reward_model(run, changes)
        return _evaluate_language_model(source, run, changes)


def find_run(path: Path) -> Run | None:
    """The run at `path`, or the one whose model that is, if it has ever finished. None for other models."""
    run = run_at(path)
    if run and not (run.path / "summary.json").exists():
        raise UserError(f"{run.path} has not finished. The command that started it resumes it.")
    return run


def eval_recipe(source: str | os.PathLike[str], changes: Mapping[str, Any]) -> EvalRecipe:
    """With a run's data, rewards and sampling, and compared with the model that it started from."""
    given: dict[str, Any] = {"model": str(source), "against": adapter_base(str(source))}
    _pin_revisions(source)
    if run := find_run(Path(source)):
        recipe = recipe_of(run)
        given = eval_keys(recipe) | {"model": str(run.model), "against": getattr(recipe, "model", None)}
        given["chat"]["template"] = None  # The saved tokenizer holds it, wherever its file is now.
        given["chat"]["date"] = given["chat"].get("date") or run.date
    for key, value in changes.items():
        given = set_key(given, key, plain(value))
    anchor_paths(given, lambda path: Path(path).expanduser())
    return checked(EvalRecipe, given, "", "The options are not valid.")


def eval_keys(recipe: Recipe) -> dict[str, Any]:
    """The keys of a training recipe that an evaluation also has."""
    keys = {key: value for key, value in plain(recipe).items() if key in EvalRecipe.model_fields}
    data = {key: value for key, value in keys["data"].items() if key in PromptDataSettings.model_fields}
    return keys | {"data": data}


def build_evaluation(recipe: EvalRecipe, rows: list[PromptRow]) -> "Evaluation":
    """Everything is checked before a model loads."""
    for name in filter(None, [recipe.model, recipe.against, *recipe.scorer_models]):
        check_model_exists(name)
    functions = {name: reward_functions(parts, rows) for name, parts in recipe.scorers.items()}

    from rlhf.experiments.generation import Evaluation

    return Evaluation(recipe, rows, functions)


def _evaluate_language_model(
    source: str | os.PathLike[str], run: Run | None, changes: dict[str, Any]
) -> dict[str, Any]:
    wanted = eval_recipe(source, changes)
    data = wanted.data
    if data.train is None and data.eval is None:
        raise UserError(f"{source} is a model and not a run, so give it prompts with --data=FILE.")
    history = History(is_complete=run is not None)
    for ancestor in lineage(wanted.model, wanted.against):
        history.add(ancestor, data)
    if run and run.identity["task"] == "sft" and history.is_complete and "data.held_out" not in changes:
        # SFT holds a dialogue out by its first prompt, and this reads its last. So all rows are candidates.
        data = data.model_copy(update={"held_out": 0})
    rows, kind = history.unseen(
        read_held_out_prompts(data, history.trained if run or history.trained else None)
    )

    evaluation = build_evaluation(wanted, rows)
    result = {"prompts": len(evaluation.prompts), "samples": wanted.samples, **kind}
    result |= summarise(*evaluation.measure(), wanted.passing)
    keys = wanted.model_dump(mode="json", exclude_defaults=True, exclude={"model", "against"})
    result["keys"] = dotted(shareable(keys, keep_numbers=False))
    if "against" in changes:
        return result | {"against": shareable(wanted.against)}
    if run and run.finished:
        _keep(run, result)
    return result


def _keep(run: Run, result: dict[str, Any]) -> None:
    try:
        write_text(run.path / "eval.json", to_json(result, indent=2))
        write_text(run.report, run_page(run, run.summary))
    except OSError as error:
        note(f"The result is not kept in {run.path}: {error.strerror}.")
    else:
        note(f"The result is in {run.path / 'eval.json'}, and in {run.report}")


def _evaluate_reward_model(run: Run, changes: dict[str, Any]) -> dict[str, Any]:
    """The figures of its card. The seed rebuilds the starting model."""
    if "samples" in changes:
        raise UserError(f"{run.path} is a reward run, which samples nothing and takes no --samples.")
    _pin_revisions(run.path)
    start = load_recipe(recipe_of(run), changes | {"processes": None})
    tuned = load_recipe(start, {"model": str(run.model), "lora": None, "chat.template": None})
    assert isinstance(start, RewardRecipe) and isinstance(tuned, RewardRecipe)
    ancestors = [
        each for each in lineage(str(run.model)) if not each.exists or each.identity["task"] == "reward"
    ]
    trained, *earlier = (original_splits(each, start.data) for each in ancestors)
    if trained:
        others = [row for splits in earlier if splits for row in splits.train + splits.validation]
        alike = [row for row in others if isinstance(row, type(trained.train[0]))]
        rows = replace(
            read_pairs(start.data, replace(trained, train=trained.train + alike)), train=trained.train
        )
    else:
        rows = read_pairs(start.data)
    with silenced():
        stage = pipeline.Stage(start, start, made_here={})

    from rlhf.trainers.reward import RewardTrainer

    stage.prepared = stage.prepared._replace(build=lambda: RewardTrainer(start, rows))
    result = {"before": stage.new_trainer().evaluate(), "after": RewardTrainer(tuned, rows).evaluate()}
    if rows.held_out and not all([trained, *earlier]):
        for figures in result.values():
            figures["held_out"] = None
            figures["concerns"] = caveats(figures) + figures["concerns"]
    return result


def _evaluate_control(run: Run, changes: dict[str, Any]) -> dict[str, Any]:
    """The return on fresh episodes. The seed rebuilds the starting policy."""
    if "data.eval" in changes:
        raise UserError(f"{run.path} is a control run, which takes no --data.")
    if "samples" in changes:
        changes["eval_episodes"] = changes.pop("samples")

    from rlhf.control.policy import ControlPolicy
    from rlhf.trainers.control import ControlTrainer

    trainer, result = pipeline.trainer(recipe_of(run), changes | {"processes": None}), {}
    assert isinstance(trainer, ControlTrainer)
    for side, policy in (("before", trainer.policy), ("after", ControlPolicy.load(run.model))):
        trainer.policy = policy
        result[side] = trainer.evaluate()
        if (found := interval(trainer.eval_returns)) and found["low"] is not None:
            result[side]["return_interval"] = [found["low"], found["high"]]
    return result


@dataclass
class History:
    """The prompts that shaped some runs' models. They come from the runs, whatever the flags now say."""

    is_complete: bool
    trained: list[PromptRow] = field(default_factory=list)
    logged: set[str] = field(default_factory=set)
    """Training prompts that are known only from `samples.jsonl`."""
    picked: set[str] = field(default_factory=set)
    """Those on which a judge picked a model."""

    def add(self, run: Run, given: DataSettings) -> None:
        """`given` may name the run's training file at a new path."""
        if not run.exists:
            self.is_complete = False
            return
        keys = run.identity
        if splits := original_splits(run, given):
            self.trained += map(prompt_only, splits.train)
        else:
            prompts, count = _logged_prompts(run, "train")
            self.logged |= prompts
            self.is_complete &= count >= keys["batch_size"] * max(len(run.metrics), 1)
        if keys["task"] == "policy" and keys["evaluation"]["judge"] and keys["evaluation"]["keep"] == "best":
            prompts, count = _logged_prompts(run, "checkup")
            self.picked |= prompts
            self.is_complete &= count > 0

    def unseen(self, splits: Splits[PromptRow]) -> tuple[list[PromptRow], dict[str, Any]]:
        """The most independent rows that there are, and the keys of the result that say what they are."""
        rows = _without(splits.eval, self.logged, "that the model was trained on") if splits.held_out else []
        if not rows:
            return splits.eval, {"held_out": False}
        kind: dict[str, Any] = {"held_out": self.is_complete or None}
        independent = _without(rows, self.picked, "on which the judge picked the model")
        return (independent, kind) if independent else (rows, kind | {"picked_the_model": True})


def _pin_revisions(source: str | os.PathLike[str]) -> None:
    """Load what the run loaded from the Hub. Its pins take precedence over those of earlier runs."""
    runs = list(lineage(str(source)))
    pin_revisions({name: commit for run in reversed(runs) for name, commit in run.revisions.items()})


def _logged_prompts(run: Run, split: str) -> tuple[set[str], int]:
    """Also the number of samples."""
    prompts, count = set(), 0
    for sample in run.lines("samples.jsonl", f'"split": "{split}"'.encode()):
        if "prompt" in sample:
            prompts.add(_key(sample["prompt"]))
            count += 1
    return prompts, count


def _without(rows: list[PromptRow], prompts: set[str], which: str) -> list[PromptRow]:
    kept = [row for row in rows if _key(row.prompt) not in prompts]
    if 0 < len(kept) < len(rows):
        note(f"Left out {len(rows) - len(kept):,} of {len(rows):,} prompts {which}.")
    return kept


def _key(prompt: Prompt) -> str:
    return json.dumps(as_messages(prompt), sort_keys=True, default=str)
