"""The rows that trainers work with. `where` names a row's file and line, for messages."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]
"""A row with no prompt holds the empty string."""
Reply = str | list[Message]
"""One assistant turn as text or, where two dialogues part earlier, all the turns that follow."""


@dataclass(frozen=True, slots=True)
class PromptRow:
    prompt: Prompt
    where: str
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, which reward functions get by name."""
    text: str | None = None
    """The prompt as the file gave it, if that was a string. Reward functions then get strings."""


@dataclass(frozen=True, slots=True)
class ReplyRow:
    prompt: Prompt
    replies: list[Reply]
    """In the file's order: judged replies, or one completion."""
    where: str
    ranks: tuple[float, ...] = (0,)
    """Lower is better, and equal is a tie."""
    scores: tuple[float, ...] | None = None
    """Their differences are margins."""
    is_document: bool = False
    """Whether the one reply is a whole text, which no chat template wraps."""


@dataclass(frozen=True, slots=True)
class Pair:
    prompt: Prompt
    chosen: Reply
    rejected: Reply
    where: str
    margin: float = 0.0
    """How much better the chosen reply was judged to be."""
    tie: bool = False

    @property
    def replies(self) -> list[Reply]:
        return [self.chosen, self.rejected]


@dataclass(frozen=True, slots=True)
class Completion:
    """A reply that the policy wrote."""

    row: PromptRow
    text: str
    """As written, less only the stop token."""
    ids: list[int]
    finished: bool
    """False if the length limit cut it off."""


@dataclass(frozen=True, slots=True)
class Score:
    total: float | None
    """None leaves the completion out of baselines and loss."""
    parts: dict[str, float | None]


def as_messages(text: str | list[Message], role: str = "user") -> list[Message]:
    """A string is one turn."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def text_of(reply: Reply) -> str:
    return "".join(turn["content"] for turn in as_messages(reply))
