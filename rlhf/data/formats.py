"""Data formats: where a record keeps its prompt, its completions and their ranking."""

import re
from typing import NamedTuple

from rlhf.data.record import KNOWN_COLUMNS, Record
from rlhf.data.rows import Completion, CompletionRow, Message, Prompt, PromptRow, as_messages

PROMPT_COLUMNS = ("prompt", "messages", "question", "instruction", "conversations")
# Two words, or a script that has no spaces.
_WORDS = re.compile(r"\S +\S|[^\x00-\x7f]{4}")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")

MAX_COMPLETIONS = 64
_SIDES = [
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
]
_VOTED = [("response_a", "response_b"), ("conversation_a", "conversation_b")]
_WINNERS = {"a": (0, 1), "b": (1, 0), "tie": (0, 0), "both_bad": (0, 0), "tie_(bothbad)": (0, 0)}
_MARKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}

COMPLETION_COLUMNS = ("completion", "response", "output", "answer")


def given_prompt(record: Record) -> Prompt | None:
    name = record.first_of(*PROMPT_COLUMNS)
    if name is None:
        is_openai = isinstance(record.cells.get("input"), dict)
        return record.text_or_messages("input") if is_openai else None
    prompt = record.text_or_messages(name)
    if name == "instruction" and record.cells.get("input"):
        return f"{prompt}\n\n{record['input']}"
    return prompt


def optional_prompt(record: Record, given: Prompt | None) -> Prompt:
    """A row may have no prompt, but one under an unknown name must not be lost in silence."""
    if given is None and not record.prompt_is_settled:
        for name, cell in record.cells.items():
            is_text = isinstance(cell, list | dict) or (isinstance(cell, str) and _WORDS.search(cell))
            if is_text and (name == "input" or name not in KNOWN_COLUMNS):
                raise record.fault(
                    f"there is no `prompt`, and `{name}` might be it. "
                    f"Set data.columns to {{prompt: {name}}}, or to {{prompt: null}} if there is none"
                )
    return completed(given or "", record)


def completed(prompt: Prompt, record: Record) -> Prompt:
    """With a transcript turned into messages, and the row's system turn in front."""
    if isinstance(prompt, str) and is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = parse_transcript(prompt)[:-1]
    if record.cells.get("system") and as_messages(prompt)[0]["role"] != "system":
        prompt = as_messages(record.text_or_messages("system"), "system") + as_messages(prompt)
    return prompt


def is_transcript(text: Prompt) -> bool:
    return isinstance(text, str) and text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def parse_transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[who], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


class Judgement(NamedTuple):
    layout: str
    sides: list[Completion]
    """As the file has them: each a completion, or a whole dialogue."""
    ranks: tuple[float, ...]
    """Lower is better, and equal is a tie."""
    scores: tuple[float, ...] | None = None
    """Their differences are margins."""


def find_judgement(record: Record) -> Judgement | None:
    for names in _SIDES + _VOTED:
        if record.first_of(*names):
            sides = [record.text_or_messages(name) for name in names]
            verdict = _graded(record) if names in _SIDES else (_vote(record), None)
            return Judgement(" and ".join(names), sides, *verdict)
    is_ranking = "ranked" in record.cells or (
        "responses" in record.cells and record.first_of("scores", "ranks")
    )
    return _ranking(record) if is_ranking else None


def _graded(record: Record) -> tuple[tuple[float, ...], tuple[float, ...] | None]:
    """A blank cell is no grade."""
    margin, chosen, rejected = (
        None if not str(record.cells.get(name, "")).strip() else record.as_number(record[name], name)
        for name in ("margin", "score_chosen", "score_rejected")
    )
    if margin is not None:
        return (0, 1), (margin, 0)
    if chosen is None or rejected is None:
        return (0, 1), None
    return (0, int(chosen != rejected)), (chosen, rejected)


def _vote(record: Record) -> tuple[float, ...]:
    if "winner_model_a" not in record.cells:
        said = "_".join(str(record["winner"]).lower().split())
        if (ranks := _WINNERS.get(said.removeprefix("model_").removeprefix("response_"))) is None:
            raise record.fault(f"`winner` must be model_a, model_b, a, b or tie, not {record['winner']!r}")
        return ranks
    names = ("winner_model_a", "winner_model_b", "winner_tie")
    a, _, tie = marks = [_MARKS.get(str(record.cells.get(name, "")).strip().lower()) for name in names]
    if None in marks or marks.count(True) != 1:
        raise record.fault(f"exactly one of {', '.join(names)} must be 1, and the others 0")
    return (0, 0) if tie else (0, 1) if a else (1, 0)


def _ranking(record: Record) -> Judgement:
    name = "ranked" if "ranked" in record.cells else "responses"
    if not isinstance(cells := record[name], list) or not 2 <= len(cells) <= MAX_COMPLETIONS:
        raise record.fault(f"`{name}` must be a list of 2 to {MAX_COMPLETIONS} completions")
    sides = [record.as_text_or_messages(cell, name) for cell in cells]
    if name == "ranked":
        return Judgement("ranked", sides, tuple(range(len(sides))))
    by = "scores" if "scores" in record.cells else "ranks"
    if not isinstance(record[by], list) or len(record[by]) != len(sides):
        raise record.fault(f"`{by}` must be a list with a number for each of the {len(sides)} responses")
    sign = -1 if by == "scores" else 1
    return Judgement(
        f"responses and {by}", sides, tuple(sign * record.as_number(cell, by) for cell in record[by])
    )


def prompt_row(record: Record) -> PromptRow:
    text = given_prompt(record)
    # Whole dialogues hold their own prompt. Beside a given one, completions and votes are just columns.
    if (text is None or _has_dialogues(record)) and (judgement := find_judgement(record)):
        prompt = _judged(record, text, judgement).prompt
    else:
        prompt = completed(text or "", record) if text is not None else ""
    if not prompt and text is None:
        raise record.lacks("prompt")
    if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]  # The policy writes that turn.
    return PromptRow(prompt, record.where, record.other_columns(), text if isinstance(text, str) else None)


def _has_dialogues(record: Record) -> bool:
    return isinstance(record.cells.get("chosen"), list) and "rejected" in record.cells


def judged_row(record: Record) -> CompletionRow:
    if (judgement := find_judgement(record)) is None:
        raise record.lacks("chosen")
    return _judged(record, given_prompt(record), judgement)


def scored_row(record: Record) -> CompletionRow:
    """Judged completions, or a prompt with one completion."""
    if (judgement := find_judgement(record)) is not None:
        return _judged(record, given_prompt(record), judgement)
    completion = _as_completion(as_messages(record.text_or_messages("completion"), "assistant"))
    return CompletionRow(optional_prompt(record, given_prompt(record)), [completion], record.where)


def example_rows(record: Record) -> list[CompletionRow]:
    """Completions to learn, each with its prompt. A dialogue gives each assistant turn, the last first."""
    given, spelled = given_prompt(record), {name.lower(): name for name in record.cells}
    column = next((spelled[name] for name in COMPLETION_COLUMNS if name in spelled), None)
    if (judgement := find_judgement(record)) is not None:
        return _best_completion(_judged(record, given, judgement))
    if name := record.first_of("messages", "conversations"):
        turns = as_messages(completed(record.text_or_messages(name), record))
        if column is None or turns[-1]["role"] == "assistant":
            answers = [at for at in range(1, len(turns)) if turns[at]["role"] == "assistant"]
            return [
                CompletionRow(turns[:at], [_as_completion([turns[at]])], record.where)
                for at in reversed(answers)
            ]
    if column is not None:
        completion = record.text_or_messages(column)
        return [_last_turn(optional_prompt(record, given), completion, record.where)]
    if given is None and isinstance(text := record.cells.get(spelled.get("text", "text")), str):
        return [CompletionRow("", [text], record.where, is_document=True)]
    raise record.lacks("completion")


def _best_completion(row: CompletionRow) -> list[CompletionRow]:
    """Nothing where all tie, or where the scores contradict the choice: either completion may then be bad."""
    best = row.ranks.index(min(row.ranks))
    if max(row.ranks) == min(row.ranks) or (row.scores and row.scores[best] < max(row.scores)):
        return []
    return [_last_turn(row.prompt, row.completions[best], row.where)]


def _last_turn(prompt: Prompt, completion: Completion, where: str) -> CompletionRow:
    """Turns before the last join the prompt, since they are not all the model's to write."""
    *between, last = as_messages(completion, "assistant")
    return CompletionRow(
        as_messages(prompt) + between if between else prompt, [_as_completion([last])], where
    )


def _judged(record: Record, given: Prompt | None, judgement: Judgement) -> CompletionRow:
    sides = judgement.sides
    if given is None and all(map(is_transcript, sides)):
        sides = [parse_transcript(str(side)) for side in sides]
    dialogues = [as_messages(side, "assistant") for side in sides]
    if all(turns[0]["role"] == "assistant" for turns in dialogues):
        prompt, shared = optional_prompt(record, given), 0
    else:
        shared = _shared_turns(dialogues)
        if shared == 0:
            raise record.fault("the dialogues differ from their first turn, so they have no prompt in common")
        prompt = completed(dialogues[0][:shared], record)
    completions = [_as_completion(turns[shared:]) for turns in dialogues]
    return CompletionRow(prompt, completions, record.where, judgement.ranks, judgement.scores)


def _shared_turns(dialogues: list[list[Message]]) -> int:
    """How many opening turns all have in common. Each keeps at least one of its own."""
    first, most = dialogues[0], min(map(len, dialogues)) - 1
    return next((at for at in range(most) if any(turns[at] != first[at] for turns in dialogues)), most)


def _as_completion(turns: list[Message]) -> Completion:
    is_plain = len(turns) == 1 and turns[0]["role"] == "assistant" and len(turns[0]) == 2
    return turns[0]["content"] if is_plain else turns
