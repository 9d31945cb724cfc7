"""One row of a file, with its columns under our names and its messages in one form."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rlhf.data.rows import Message, Prompt, as_messages
from rlhf.errors import UserError

# Columns with a meaning here. They match in any case, and with spaces or hyphens for underscores.
_JUDGING_COLUMNS = {
    *("chosen_messages", "rejected_messages", "preferred_output", "non_preferred_output"),
    *("response_a", "response_b", "conversation_a", "conversation_b"),
    *("winner", "winner_model_a", "winner_model_b", "winner_tie"),
    *("margin", "score_chosen", "score_rejected", "ranked", "responses", "scores", "ranks"),
}
KNOWN_COLUMNS = _JUDGING_COLUMNS | {
    *("prompt", "messages", "conversations", "question", "instruction", "input", "system"),
    *("completion", "chosen", "rejected"),
}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")


class Record:
    def __init__(self, cells: dict[str, Any], where: str, columns: Mapping[str, str | None]) -> None:
        """`columns` maps our names to the file's. None says that the file has no such column."""
        self.where, self._given = where, cells
        self.prompt_is_settled = "prompt" in columns
        taken = {_plain(theirs) for theirs in columns.values() if theirs is not None}
        self.cells = {
            _our_name(name): cell
            for name, cell in cells.items()
            if cell is not None and _plain(name) not in taken and _plain(name) not in columns
        }
        for ours, theirs in columns.items():
            if theirs is not None and (cell := self.named(theirs, "data.columns")) is not None:
                self.cells[ours] = cell

    def named(self, name: str, key: str) -> Any:
        """The cell that the recipe's `key` names."""
        try:
            return look_up(self._given, name)
        except KeyError:
            raise self.fault(
                f"{key} names {name}, but the columns here are {', '.join(self._given)}"
            ) from None

    def other_columns(self) -> dict[str, Any]:
        """All but the prompt, for reward functions. A column of a judgement keeps its spelling."""
        spelled = {_plain(name): name.strip() for name in self._given if _plain(name) in _JUDGING_COLUMNS}
        return {spelled.get(name, name): cell for name, cell in self.cells.items() if name != "prompt"}

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self.cells), None)

    def fault(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}.")

    def lacks(self, name: str) -> UserError:
        found = ", ".join(self._given)
        hint = "data.columns maps other names"
        if len(self._given) == 1:
            hint += ". Delete any title above the headings"
        return self.fault(f"there is no `{name}` among the columns {found}. {hint}")

    def __getitem__(self, name: str) -> Any:
        if name not in self.cells:
            raise self.lacks(name)
        return self.cells[name]

    def text_or_messages(self, name: str) -> Prompt:
        return self.as_text_or_messages(self[name], name)

    def as_text_or_messages(self, cell: Any, name: str) -> Prompt:
        if isinstance(cell, dict):
            cell = cell.get("messages") or [cell]
        if isinstance(cell, list) and cell and all(isinstance(turn, dict) for turn in cell):
            cell = [self._message(turn, name) for turn in cell]
        elif not isinstance(cell, str):
            raise self.fault(
                f"`{name}` must be text, or a list of messages that each have a role and a content"
            )
        for turn in as_messages(cell):
            if not turn["content"].isascii() and _HALF_CHARACTER.search(turn["content"]):
                raise self.fault(
                    f"`{name}` holds half of a character (a lone surrogate), as when an emoji is cut"
                )
        return cell

    def as_number(self, cell: Any, name: str) -> float:
        # Spreadsheets write 0,5 in many countries. With three digits after it, it could be a thousand.
        text = re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", str(cell).strip())
        try:
            if math.isfinite(number := float(text)):
                return number
        except ValueError:
            pass
        raise self.fault(f"`{name}` must be a number such as 1.5, not {str(cell)[:40]!r}")

    def _message(self, turn: dict[str, Any], name: str) -> Message:
        if "from" in turn and "role" not in turn:  # ShareGPT
            turn = {"role": _ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
        content = turn.get("content") or ("" if turn.get("tool_calls") else turn.get("content"))
        if isinstance(content, list):
            content = "".join(self._text_of(part, name) for part in content)
        if not (isinstance(turn.get("role"), str) and isinstance(content, str)):
            raise self.fault(f"each message in `{name}` must have a role, and text as its content")
        # Arrow gives every message the keys of all the others, as nulls.
        return {key: value for key, value in turn.items() if value is not None} | {"content": content}

    def _text_of(self, part: Any, name: str) -> str:
        if isinstance(part, dict) and part.get("type") == "text":
            part = part.get("value") if part.get("text") is None else part["text"]
        if not isinstance(part, str):
            raise self.fault(f"`{name}` has a part that is not text, and only text can be trained on")
        return part


def look_up(cells: Mapping[str, Any], name: str) -> Any:
    """A column as a person would name it or, with dots, a key inside one. Raises KeyError."""
    by_name = {_plain(key): cell for key, cell in cells.items()}
    first, _, rest = name.partition(".")
    if name in cells or _plain(name) in by_name or not rest:
        return cells[name] if name in cells else by_name[_plain(name)]
    inner = by_name[_plain(first)]
    if inner is not None and not isinstance(inner, dict):
        raise KeyError(name)
    return None if inner is None else look_up(inner, rest)


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _our_name(name: str) -> str:
    return _plain(name) if _plain(name) in KNOWN_COLUMNS else name.strip()
