"""Data formats: how a record becomes the rows of RL, of SFT, of preference training and of scoring."""

from contextlib import suppress
from dataclasses import replace

from rlhf.data.cells import parsed
from rlhf.data.conversions import Conversion, converted
from rlhf.data.feedback import VOTES_ADVICE, Judgement, find_judgement, turn_lists
from rlhf.data.prompts import (
    AMBIGUOUS_COLUMNS,
    completed,
    given_prompt,
    is_transcript,
    optional_prompt,
    parse_transcript,
    with_context,
)
from rlhf.data.record import (
    COMPLETION_COLUMNS,
    DIALOGUE_COLUMNS,
    KNOWN_COLUMNS,
    PROMPT_COLUMNS,
    Record,
    is_cut,
)
from rlhf.data.rows import Completion, CompletionRow, Message, Pair, Prompt, PromptRow, as_messages, text_of
from rlhf.errors import UserError

_PAIR_COLUMNS = {"prompt", "chosen", "rejected"}
_MEANINGFUL = {*KNOWN_COLUMNS, *AMBIGUOUS_COLUMNS}


def prompt_row(record: Record) -> PromptRow:
    is_arena = turn_lists(record) is not None
    given = None if is_arena else given_prompt(record)
    # Whole dialogues hold their prompt. Beside a given one, completions and votes are just columns.
    if (given is None or _has_dialogues(record)) and (judgement := find_judgement(record)):
        prompt = judged_row(record, judgement).prompt
    else:
        prompt = completed(given, record) if given is not None else with_context("", record)
    if not prompt and given is None:
        raise record.lacks("prompt")
    dialogue = dialogue_prompt(record)
    if dialogue and dialogue[0]["role"] == "system" and as_messages(prompt)[0]["role"] != "system":
        converted(Conversion.SYSTEM)
        prompt = dialogue[:1] + as_messages(prompt)
    if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]  # The policy writes that turn.
    text = given
    if isinstance(given, str) and isinstance(longer := with_context(given, record), str):
        text = longer
    text = text if isinstance(text, str) else None
    return PromptRow(prompt, record.where, record.other_columns(), text, record.template_kwargs())


def dialogue_prompt(record: Record) -> list[Message] | None:
    """For a row that has a whole dialogue beside its `prompt`, what comes before the last assistant turn."""
    if record.filled("prompt") and record.filled(*DIALOGUE_COLUMNS):
        with suppress(UserError):  # RL can do without it.
            turns, _ = _dialogue(record)
            ends = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
            return turns[: ends[-1]] if ends else turns
    return None


def _has_dialogues(record: Record) -> bool:
    chosen = record.cells.get("chosen")
    chosen = parsed(chosen, record.where) if record.is_table else chosen
    return isinstance(chosen, list) and "rejected" in record.cells and isinstance(chosen and chosen[0], dict)


def plain_pair(record: Record) -> Pair | None:
    """A shortcut for the commonest row: three texts, in which there is nothing to interpret."""
    if record.votes is not None or record.cells.keys() & _MEANINGFUL != _PAIR_COLUMNS:
        return None
    texts = prompt, chosen, rejected = record["prompt"], record["chosen"], record["rejected"]
    for text in texts:
        if not isinstance(text, str) or text.lstrip()[:1] in "[{" or "Human:" in text or is_cut(text):
            return None
    return Pair(prompt, chosen, rejected, record.where) if chosen != rejected else None


def required_judgement(record: Record) -> Judgement:
    if (judgement := find_judgement(record)) is None:
        raise record.lacks("chosen", ". One completion needs a `label` or a `rating`" + VOTES_ADVICE)
    return judgement


def judged_row(record: Record, judgement: Judgement | None = None) -> CompletionRow:
    """The completions that were compared. Dialogues are split at the turn where they part."""
    judgement = judgement or required_judgement(record)
    sides, given = judgement.sides, None if turn_lists(record) else given_prompt(record)
    if given is None and all(map(is_transcript, sides)):
        sides = [parse_transcript(str(side)) for side in sides]
    dialogues = [as_messages(side, "assistant") for side in sides]
    if all(turns[0]["role"] == "assistant" for turns in dialogues):
        prompt, shared = optional_prompt(record, given), 0
    else:
        shared = _shared_turns(dialogues)
        if shared == 0:
            raise record.fault("the dialogues differ from their first turn, so they have no prompt in common")
        prompt = completed(_with_given(dialogues[0], given, record, shared), record)
    completions = [_as_completion(turns[shared:]) for turns in dialogues]
    return CompletionRow(
        prompt,
        completions,
        record.where,
        judgement.ranks,
        judgement.scores,
        template_kwargs=record.template_kwargs(),
    )


def _with_given(dialogue: list[Message], given: Prompt | None, record: Record, turns: int) -> list[Message]:
    """A dialogue's first `turns`. A prompt beside it should repeat it, but may add a system turn."""
    opening = dialogue[:turns]
    if not given:
        return opening
    if not isinstance(given, str) and given[0]["role"] == "system" != dialogue[0]["role"]:
        opening, given = [given[0], *opening], given[1:]
    said, first = ("".join(text_of(text).split()) for text in (given, dialogue))
    asked = next(("".join(turn["content"].split()) for turn in dialogue if turn["role"] == "user"), "")
    if said not in first and asked not in said:
        with record.optional(str(record.first_of(*PROMPT_COLUMNS))):
            raise record.fault(
                "the prompt's text is not in the dialogue beside it. Set data.columns to {context: prompt} "
                "to add it, or to {prompt: null} to leave it out"
            )
    return opening


def has_completion(record: Record) -> bool:
    """Whether `completion_row` can read it."""
    name = record.first_of(*DIALOGUE_COLUMNS)
    return bool(record.first_of(*COMPLETION_COLUMNS)) or (
        name is not None and as_messages(record.text_or_messages(name))[-1]["role"] == "assistant"
    )


def completion_row(record: Record) -> CompletionRow:
    """A prompt with one completion, or a dialogue and its last turn."""
    turns, start = _dialogue(record)
    start = start or len(turns) - 1
    if turns[start]["role"] != "assistant":
        raise record.lacks("completion")
    return CompletionRow(
        _as_prompt(turns[:start], record),
        [_as_completion(turns[start:])],
        record.where,
        template_kwargs=record.template_kwargs(),
    )


def scored_row(record: Record) -> CompletionRow:
    """Judged completions, or a prompt with one completion."""
    judgement = find_judgement(record)
    return completion_row(record) if judgement is None else judged_row(record, judgement)


def is_document(record: Record) -> bool:
    others = ("prompt", "question", "instruction", *DIALOGUE_COLUMNS, *COMPLETION_COLUMNS)
    return isinstance(record.cells.get("text"), str) and record.first_of(*others) is None


def example_rows(record: Record, judgement: Judgement | None) -> list[CompletionRow]:
    """Completions for SFT, each with its prompt. A dialogue gives each assistant turn, the last first."""
    if judgement is not None:
        return _best_completion(judged_row(record, judgement), record)
    if is_document(record):
        return [CompletionRow("", [str(record.text_or_messages("text"))], record.where, is_document=True)]
    turns, start = _dialogue(record)
    for name in record.filled("reasoning", "thinking") if record.strict and start is not None else ():
        if isinstance(cell := record.cells[name], str) and cell.strip() not in text_of(turns[-1:]):
            raise record.fault(
                f"`{name}` might be the completion's reasoning. Set data.columns to "
                f"{{reasoning_content: {name}}} to train on it, or to {{{name}: null}} to leave it out"
            )
    if start == len(turns) - 1 and record.messages.is_target(turns[start]):
        row = CompletionRow(_as_prompt(turns[:start], record), [_as_completion(turns[start:])], record.where)
        return [replace(row, template_kwargs=record.template_kwargs())]
    return _turn_rows(turns, start or 1, record)


def _dialogue(record: Record) -> tuple[list[Message], int | None]:
    """All of a row's turns, and the index at which its completion column starts, if it has one."""
    column, name = record.first_of(*COMPLETION_COLUMNS), record.first_of(*DIALOGUE_COLUMNS)
    given = given_prompt(record) if name is None or "prompt" in record.cells else None
    if name is not None:
        turns = as_messages(record.text_or_messages(name))
        if column is None or turns[-1]["role"] == "assistant":
            return as_messages(completed(_with_given(turns, given, record, len(turns)), record)), None
        given = turns if given is None else _with_given(turns, given, record, len(turns))
    if column is None:
        raise record.lacks("completion")
    completion = as_messages(record.text_or_messages(column), "assistant")
    if record.filled("reasoning_content") and "reasoning_content" not in completion[0]:
        converted(Conversion.REASONING)
        completion[0]["reasoning_content"] = text_of(record.text_or_messages("reasoning_content"))
    if completion[0]["role"] != "assistant" and completion[-1]["role"] == "assistant":  # A whole dialogue.
        return as_messages(completed(_with_given(completion, given, record, len(completion)), record)), None
    prompt = as_messages(optional_prompt(record, given))
    return prompt + completion, len(prompt)


def _as_prompt(turns: list[Message], record: Record) -> Prompt:
    """One user turn is a string again, if the file gave it as one."""
    name = record.first_of("prompt", *DIALOGUE_COLUMNS, "question", "instruction")
    cell = record.cells.get(name or "", "")
    was_text = isinstance(cell, str) and len(turns) == 1 and turns[0]["role"] == "user" and len(turns[0]) == 2
    return turns[0]["content"] if was_text and turns[0]["content"].startswith(cell) else turns


def _turn_rows(turns: list[Message], start: int, record: Record) -> list[CompletionRow]:
    """A row for each target from `start` on. They share `turns`, so their memory is linear in it."""
    variables = record.template_kwargs()
    return [
        CompletionRow(
            turns,
            [_as_completion([turns[index]])],
            record.where,
            template_kwargs=variables,
            context_turns=index,
        )
        for index in reversed(range(start, len(turns)))
        if record.messages.is_target(turns[index])
    ]


def _best_completion(row: CompletionRow, record: Record) -> list[CompletionRow]:
    """Nothing where all tie, or where the scores contradict the choice: either completion may then be bad."""
    best = row.ranks.index(min(row.ranks))
    if max(row.ranks) == min(row.ranks) or (row.scores and row.scores[best] < max(row.scores)):
        return []
    completion, prompt = as_messages(row.completions[best], "assistant"), as_messages(row.prompt)
    if len(completion) == 1:
        return [
            CompletionRow(row.prompt, [row.completions[best]], row.where, template_kwargs=row.template_kwargs)
        ]
    # What was judged is the last turn, with the tool calls that led to it.
    start = len(completion) - 1
    while start and (completion[start - 1]["role"] == "tool" or "tool_calls" in completion[start - 1]):
        start -= 1
    return _turn_rows(prompt + completion, len(prompt) + start, record)


def _shared_turns(dialogues: list[list[Message]]) -> int:
    """How many opening turns all have in common. Each keeps at least one turn as its completion."""
    first, most = dialogues[0], min(map(len, dialogues)) - 1
    return next((at for at in range(most) if any(turns[at] != first[at] for turns in dialogues)), most)


def _as_completion(turns: list[Message]) -> Completion:
    is_plain = len(turns) == 1 and turns[0]["role"] == "assistant" and len(turns[0]) == 2
    return turns[0]["content"] if is_plain else turns
