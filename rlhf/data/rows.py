"""The rows that trainers work with. `where` names a row's file and line, for messages."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

Message = dict[str, Any]
Prompt = str | list[Message]
"""A row with no prompt holds the empty string."""
Completion = str | list[Message]
"""One assistant turn as text or, where two dialogues part earlier, all the turns that follow."""


@dataclass(frozen=True, slots=True)
class PromptRow:
    """A prompt for RL."""

    prompt: Prompt
    where: str
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, which reward functions get by name."""
    text: str | None = None
    """The prompt as the file gave it, if that was a string. Reward functions then get strings."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template: its `tools`, and its `chat_template_kwargs`."""


@dataclass(frozen=True, slots=True)
class CompletionRow:
    """A prompt with one completion, to train on or to score, or with several that were compared."""

    context: Prompt
    """The prompt or, with `context_turns`, a whole dialogue that the rows of its turns share."""
    completions: list[Completion]
    """In the file's order: judged completions, or one completion."""
    where: str
    ranks: tuple[float, ...] = (0,)
    """Lower is better, and equal is a tie."""
    scores: tuple[float, ...] | None = None
    """As the file graded the completions."""
    is_document: bool = False
    """Whether the one completion is a whole text, which no chat template wraps."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template: its `tools`, and its `chat_template_kwargs`."""
    context_turns: int | None = None
    rating: float | None = None
    """Higher is better. A thumb up or down is True or False."""

    @property
    def prompt(self) -> Prompt:
        return self.context if self.context_turns is None else self.context[: self.context_turns]


@dataclass(frozen=True, slots=True)
class Pair:
    """Two completions of one prompt, the better one first."""

    prompt: Prompt
    chosen: Completion
    rejected: Completion
    where: str
    margin: float = 0.0
    """How much better the chosen completion was judged to be."""
    tie: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template: its `tools`, and its `chat_template_kwargs`."""
    score_gap: float = 0.0
    """Without a margin, `score_chosen` minus `score_rejected`, on whatever scale the file uses."""

    @property
    def completions(self) -> list[Completion]:
        return [self.chosen, self.rejected]


Row = TypeVar("Row", PromptRow, Pair, CompletionRow)


def prompt_only(row: PromptRow | Pair | CompletionRow) -> PromptRow:
    return PromptRow(row.prompt, row.where, template_kwargs=row.template_kwargs)


def text_only(row: Row) -> Row | None:
    """Without template variables, reasoning fields, tool calls and tool results. None if nothing is left."""

    def plain(turns: str | list[Message]) -> str | list[Message]:
        if isinstance(turns, str):
            return turns
        kept = (turn for turn in turns if turn["content"] and turn["role"] in ("system", "user", "assistant"))
        return [{"role": turn["role"], "content": turn["content"]} for turn in kept] or ""

    prompt = plain(row.prompt)
    if isinstance(row, PromptRow):
        return replace(row, prompt=prompt, template_kwargs={})
    sides = list(map(plain, row.completions))
    if isinstance(row, Pair):
        return replace(row, prompt=prompt, chosen=sides[0], rejected=sides[1], template_kwargs={})
    row = replace(row, context=prompt, context_turns=None, completions=sides, template_kwargs={})
    return row if any(sides) else None


def feedback_kind(row: Pair | CompletionRow) -> str:
    """What a reward model's row is one of: pairs, thumbs or ratings."""
    return "pairs" if isinstance(row, Pair) else "thumbs" if isinstance(row.rating, bool) else "ratings"


def fingerprint(row: Pair | CompletionRow) -> str:
    """It finds a row again, without quoting it."""
    text = json.dumps([row.prompt, row.completions, row.template_kwargs], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def as_messages(text: str | list[Message], role: str = "user") -> list[Message]:
    """A string is one turn."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def text_of(completion: Completion) -> str:
    return "".join(turn["content"] for turn in as_messages(completion))


def written_text(completion: Completion) -> str:
    """All that a completion holds: its reasoning, its text and its tool calls."""
    if isinstance(completion, str):
        return completion
    parts = [
        part
        for turn in completion
        for part in (
            turn.get("reasoning_content", ""),
            turn["content"],
            *(
                json.dumps(call["function"], ensure_ascii=False, default=str)
                for call in turn.get("tool_calls", ())
            ),
        )
    ]
    return "".join(parts)
