"""What a record's columns mean."""

import re
from collections.abc import Mapping
from typing import Any

from rlhf.data.rows import Message, Prompt, PromptRow, Reply, ReplyRow, as_messages
from rlhf.errors import UserError

PROMPT_COLUMNS = ("prompt", "messages", "question", "instruction")
KNOWN_COLUMNS = {*PROMPT_COLUMNS, "input", "system", "chosen", "rejected", "completion"}
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


class Record:
    """One row of a file, under the names that the layouts use."""

    def __init__(self, cells: dict[str, Any], where: str, columns: Mapping[str, str | None]) -> None:
        self.where = where
        self.found = ", ".join(cells)
        self.prompt_is_settled = "prompt" in columns
        own_names = {theirs.strip().lower(): ours for ours, theirs in columns.items() if theirs is not None}
        if absent := own_names.keys() - {name.strip().lower() for name in cells}:
            raise self.fault(f"data.columns names {min(absent)}, but the columns here are {self.found}")
        self.cells = {}
        for name, cell in cells.items():
            plain = name.strip().lower()
            if cell is not None and (plain in own_names or plain not in columns):
                self.cells[own_names.get(plain, plain if plain in KNOWN_COLUMNS else name.strip())] = cell

    def fault(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}.")

    def lacks(self, name: str) -> UserError:
        return self.fault(
            f"there is no `{name}` among the columns {self.found}. data.columns maps other names"
        )

    def text_or_messages(self, name: str) -> str | list[Message]:
        if name not in self.cells:
            raise self.lacks(name)
        cell = self.cells[name]
        if not isinstance(cell, str) and not (isinstance(cell, list) and cell and all(map(is_message, cell))):
            raise self.fault(
                f"`{name}` must be text, or a list of messages that each have a role and a content"
            )
        if any(_HALF_CHARACTER.search(turn["content"]) for turn in as_messages(cell)):
            raise self.fault(
                f"`{name}` holds half of a character (a lone surrogate), as when an emoji is cut"
            )
        return cell


def is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def prompt_row(record: Record) -> PromptRow:
    text = _given_prompt(record)
    given = pair_row(record).prompt if "chosen" in record.cells else text
    if given is None or (given == "" and "chosen" in record.cells):
        raise record.lacks("prompt")
    prompt = _complete(given, record)
    if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]  # The policy writes that turn.
    others = {name: cell for name, cell in record.cells.items() if name != "prompt"}
    return PromptRow(prompt, record.where, others, text if isinstance(text, str) else None)


def pair_row(record: Record) -> ReplyRow:
    sides = [record.text_or_messages(name) for name in ("chosen", "rejected")]
    if _given_prompt(record) is None and all(
        isinstance(side, str) and _is_transcript(side) for side in sides
    ):
        sides = [_parse_transcript(str(side)) for side in sides]
    first, second = (as_messages(side, "assistant") for side in sides)
    if first[0]["role"] == second[0]["role"] == "assistant":
        return ReplyRow(_optional_prompt(record), [as_reply(first), as_reply(second)], record.where)

    # Each side is a whole dialogue, and the prompt is the turns that they share.
    shared = 0
    while shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
        shared += 1
    if shared == 0:
        raise record.fault("the two dialogues differ from their first turn, so they have no prompt in common")
    replies = [as_reply(first[shared:]), as_reply(second[shared:])]
    return ReplyRow(_complete(first[:shared], record), replies, record.where)


def scored_row(record: Record) -> ReplyRow:
    """A pair, or a prompt with one completion."""
    if "chosen" in record.cells or "rejected" in record.cells:
        return pair_row(record)
    completion = as_messages(record.text_or_messages("completion"), "assistant")
    return ReplyRow(_optional_prompt(record), [as_reply(completion)], record.where)


def as_reply(turns: list[Message]) -> Reply:
    is_plain = len(turns) == 1 and turns[0]["role"] == "assistant" and len(turns[0]) == 2
    return turns[0]["content"] if is_plain else turns


def _given_prompt(record: Record) -> Prompt | None:
    name = next((name for name in PROMPT_COLUMNS if name in record.cells), None)
    if name is None:
        return None
    prompt = record.text_or_messages(name)
    return (
        f"{prompt}\n\n{record.cells['input']}"
        if name == "instruction" and record.cells.get("input")
        else prompt
    )


def _optional_prompt(record: Record) -> Prompt:
    """A row may have no prompt, but one under an unknown name must not be lost in silence."""
    prompt = _given_prompt(record)
    if prompt is None and not record.prompt_is_settled:
        for name in record.cells.keys() - {"system", "chosen", "rejected", "completion"}:
            cell = record.cells[name]
            if isinstance(cell, list | dict) or (isinstance(cell, str) and " " in cell.strip()):
                raise record.fault(
                    f"there is no `prompt`, and `{name}` might be it. "
                    f"Set data.columns to {{prompt: {name}}}, or to {{prompt: null}} if there is none"
                )
    return _complete(prompt or "", record)


def _complete(prompt: Prompt, record: Record) -> Prompt:
    """With a transcript turned into messages, and the row's system turn in front."""
    if isinstance(prompt, str) and _is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = _parse_transcript(prompt)[:-1]
    if record.cells.get("system") and as_messages(prompt)[0]["role"] != "system":
        prompt = as_messages(record.text_or_messages("system"), "system") + as_messages(prompt)
    return prompt


def _is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _parse_transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[who], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]
