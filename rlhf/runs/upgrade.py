"""Resuming a run of release 0.1.0: what has changed in its rows and rewards, and its figures anew."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rlhf.data.conversions import Conversion
from rlhf.data.rows import Completion, CompletionRow, Pair, Prompt, PromptRow, as_messages, text_of
from rlhf.models.chat import REASONING_NOT_SCORED, Renderer, RowRefused
from rlhf.models.packing import Ids
from rlhf.recipe.rewards import RewardSettings
from rlhf.recipe.schema import DpoRecipe
from rlhf.rewards.llm_judge import judge
from rlhf.rewards.verifiers import exact_answer, regex
from rlhf.runs.checkpoints import Checkpoint
from rlhf.runs.folder import Run
from rlhf.runs.resume import resume
from rlhf.terminal import note
from rlhf.trainers.base import Metrics, Trainer
from rlhf.trainers.loop import SAMPLES_SHOWN
from rlhf.trainers.policy import PolicyTrainer
from rlhf.trainers.reward import RewardTrainer
from rlhf.trainers.supervised import SupervisedTrainer
from rlhf.user_code import definition_of, import_named

type AnyRow = PromptRow | Pair | CompletionRow

COMPARED_ROWS, COMPARED_TOKENS = 100, 10_000
_PLAIN_TURNS = "turns are rendered as the model writes them, from its generation prompt to its end of turn"


def resume_format_1(
    trainer: Trainer,
    run: Run,
    checkpoint: Checkpoint,
    conversions: Collection[Conversion],
    planned_steps: int | None,
    holds_start: bool,
) -> dict[str, Any]:
    """Returns the run's notes. `holds_start` says that the new trainer has the run's starting weights."""
    # Always, so that no figure of that release's rows or rewards can stand beside the final ones.
    before = trainer.evaluate() if holds_start else {}
    start = {
        "before": before,
        "samples_before": trainer.samples[:SAMPLES_SHOWN],
        "samples_to_log": trainer.samples,
    }
    notes = resume(trainer, checkpoint)
    changes = _changes(trainer, run, conversions)
    if planned_steps not in (None, trainer.steps):
        changes.append(f"its epochs take {trainer.steps:,} steps, not {planned_steps:,}")
    if before and (rows := notes["before"]["rows"]) != before["rows"]:
        changes.append(f"evaluation has {before['rows']:,} rows, not {rows:,}")
    if not changes:
        return notes | start if holds_start else notes
    note(f"This run began under release 0.1.0. From here on, {'; '.join(changes)}.")
    _measure_best_again(trainer)
    return notes | start | {"upgrade": {"step": checkpoint.step, "changes": changes}}


def _changes(trainer: Trainer, run: Run, conversions: Collection[Conversion]) -> list[str]:
    """A clause for each change that applies to this run. `conversions` were made as its rows were read."""
    found = [conversion.value for conversion in Conversion if conversion in conversions]
    if isinstance(trainer, PolicyTrainer):
        prompts = trainer.prompts
        rows = prompts.train.rows + prompts.eval.rows
        found += _rendering_changes(prompts.renderer, rows) + _reward_changes(trainer, run)
        for scorer in prompts.scorers:
            found += [
                f"for reward models, {change}" for change in _rendering_changes(scorer.renderer, rows, "A")
            ]
        if prompts.renderer.stop_strings or _stops_at_new_token(trainer):
            found.append("completions stop at the chat template's end of turn")
    elif isinstance(trainer, SupervisedTrainer | RewardTrainer):
        examples = trainer.dataset.train + trainer.dataset.eval
        found += _rendering_changes(
            trainer.dataset.renderer, examples, trains_on_completions=isinstance(trainer, SupervisedTrainer)
        )
        if trainer.recipe.task == "sft" and not all(text_of(row.completions[0]).strip() for row in examples):
            found.append("turns that hold only tool calls or reasoning are trained on")
        if isinstance(trainer.recipe, DpoRecipe) and "sft" in trainer.recipe.trl.get("loss_type", ()):
            found.append("the `sft` loss is a mean over the whole batch")
    return list(dict.fromkeys(found))


def _rendering_changes(
    renderer: Renderer,
    rows: Sequence[AnyRow],
    completion: str | None = None,
    trains_on_completions: bool = False,
) -> list[str]:
    """Renders some rows of each kind as today and as that release did. Prompts get `completion`."""
    found = []
    if "strftime_now" in str(renderer.tokenizer.chat_template):
        found.append("the chat template's date is fixed for the run")
    compared: Counter[str] = Counter()
    for row in rows:
        sides: Sequence[Completion | None] = [completion] if isinstance(row, PromptRow) else row.completions
        compared[cause := _likely_cause(row, sides)] += 1
        if compared[cause] > COMPARED_ROWS or (isinstance(row, CompletionRow) and row.is_document):
            continue
        if trains_on_completions:
            sides = [*sides, None]  # The prompt's end decides where the loss starts.
        with suppress(RowRefused):
            if fit := renderer.completions(row.prompt, sides, COMPARED_TOKENS, row.template_kwargs):
                if REASONING_NOT_SCORED in fit.notes:
                    found.append("a completion's reasoning is not scored")
                elif not renderer.has_template:
                    found += [cause] * (cause != _PLAIN_TURNS)
                elif not fit.shortened and not all(
                    map(partial(_is_as_released, renderer, row.prompt), sides, fit.ids)
                ):
                    found.append(cause)
    return found


def _likely_cause(row: AnyRow, sides: Sequence[Completion | None]) -> str:
    """Of a difference in this row's rendering, if there is one."""
    if row.template_kwargs:
        return "a row's tools and `chat_template_kwargs` go to the chat template"
    turns = [turn for part in (row.prompt, *sides) for turn in as_messages(part or "")]
    if any("tool_calls" in turn for turn in turns):
        return "tool calls are rendered in the model's format"
    if any("reasoning_content" in turn for turn in turns):
        return "reasoning is rendered in the model's format"
    return _PLAIN_TURNS


def _is_as_released(renderer: Renderer, prompt: Prompt, completion: Completion | None, ids: Ids) -> bool:
    """That release gave the template the turns alone, and took its text as it came."""
    tokenizer, chat, today = renderer.tokenizer, renderer.chat, renderer.decode(ids)
    if prompt and isinstance(prompt, str) and today.startswith(prompt):  # It was rendered already.
        return True
    turns = as_messages(prompt) + ([] if completion is None else as_messages(completion, "assistant"))
    if chat.system is not None and all(turn["role"] != "system" for turn in turns):
        turns = as_messages(chat.system, "system") + turns
    variables = {"strftime_now": chat.date and chat.date.strftime} | chat.kwargs
    try:
        text = tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=completion is None, **variables
        )
    except Exception:  # A template may raise anything. The release was then given other turns.
        return False
    return today == renderer.decode(tokenizer.encode(str(text), add_special_tokens=False, verbose=False))


def _stops_at_new_token(trainer: PolicyTrainer) -> bool:
    """That release knew the EOS tokens, and a special token that directly follows the last answer."""
    renderer, model = trainer.prompts.renderer, trainer.model
    ends = set(trainer.stops.ids) - set(renderer.eos_ids(model))
    if not ends:
        return False
    tokens, turns = renderer.tokenizer.added_tokens_decoder, as_messages("Q") + as_messages("zq", "assistant")
    text = renderer.tokenizer.apply_chat_template(turns, tokenize=False, **renderer.chat.kwargs)
    closing = str(text).rpartition("zq")[2].lstrip()
    return not all(tokens[end].special and closing.startswith(tokens[end].content) for end in ends)


def _reward_changes(trainer: PolicyTrainer, run: Run) -> list[str]:
    rewards = list(filter(None, [*trainer.recipe.rewards, trainer.recipe.evaluation.judge]))
    functions = list(map(_function, rewards))
    found = []
    if exact_answer in functions:
        found.append("exact_answer compares answers with math-verify")
    if judge in functions:
        found.append("the LLM judge is asked for a structured score, and its refusal is no longer dropped")
    scores_answers = any(
        (reward.models or function in (exact_answer, judge, regex)) and not reward.include_reasoning
        for reward, function in zip(rewards, functions, strict=True)
    )
    if scores_answers and _has_written_reasoning(trainer, run):
        found.append("rewards score the answer after the reasoning, and unfinished reasoning is no answer")
    return found


def _function(reward: RewardSettings) -> Any:
    """Without any `functools.partial` around it."""
    given = reward.function
    return given and definition_of(
        import_named(given, "reward function") if isinstance(given, str) else given
    )


def _has_written_reasoning(trainer: PolicyTrainer, run: Run) -> bool:
    renderer, prompt_ids = trainer.prompts.renderer, trainer.prompts.train[0].ids
    texts = (text_of(line.get("completion") or "") for line in run.lines("samples.jsonl"))
    return any(renderer.answer(prompt_ids, text) != text for text in texts)


def _measure_best_again(trainer: Trainer) -> None:
    """The best weights so far, and the judge's peak, must be measured as later evaluations will be."""
    if isinstance(trainer, PolicyTrainer):
        trainer.callback.alarms.forget_peak()
    if not (best := trainer.best) or not best.has_copy:
        return
    with best.in_use():
        trainer.after_loading()
        loss = _validation_loss(trainer)
    trainer.after_loading()
    best.loss = best.loss if loss is None else loss


def _validation_loss(trainer: Trainer) -> float | None:
    if isinstance(trainer, RewardTrainer):
        return trainer.calibration.loss
    figures: Metrics = trainer.validate()
    return None if figures["judge"] is None else -figures["judge"]
