"""The rows that trainers work with. `where` names a row's file and line, for messages."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]
"""A row with no prompt holds the empty string."""
Reply = str | list[Message]
"""One assistant turn as text or, where two dialogues part earlier, all the turns that follow."""


@dataclass(frozen=True)
class PromptRow:
    prompt: Prompt
    where: str
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, which reward functions get by name."""
    text: str | None = None
    """The prompt as the file gave it, if that was a string. Reward functions then get strings."""


@dataclass(frozen=True)
class ReplyRow:
    prompt: Prompt
    replies: list[Reply]
    """The chosen and the rejected reply, or one completion."""
    where: str


@dataclass(frozen=True)
class Completion:
    """A reply that the policy wrote."""

    row: PromptRow
    text: str
    """As written, less only the stop token."""
    ids: list[int]
    finished: bool
    """False if the length limit cut it off."""


@dataclass(frozen=True)
class Score:
    total: float | None
    """None leaves the completion out of baselines and loss."""
    parts: dict[str, float | None]


def as_messages(text: str | list[Message], role: str = "user") -> list[Message]:
    """A string is one turn."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text
