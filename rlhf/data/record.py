"""One row of a file, with its columns under their standard names. It remembers which of them were read."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rlhf.data.cells import TableRow, is_blank, parsed, plain_name
from rlhf.data.conversions import Conversion, converted
from rlhf.data.messages import TOOL_KEYS, MessageReader
from rlhf.data.rows import Prompt
from rlhf.errors import UserError
from rlhf.recipe.data import Columns, VoteSettings

PROMPT_COLUMNS = ("prompt", "messages", "question", "instruction", "conversations", "contents")
DIALOGUE_COLUMNS = ("messages", "conversations", "contents")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
COMPLETION_COLUMNS = ("completion", "response", "output", "answer")
KNOWN_COLUMNS = {
    *PROMPT_COLUMNS,
    *SYSTEM_COLUMNS,
    *TOOL_KEYS,
    *("input", "context", "passage", "history", "chat_template_kwargs", "completion", "label", "rating"),
    *("chosen", "rejected", "chosen_messages", "rejected_messages"),
    *("preferred_output", "non_preferred_output"),
    *("response_a", "response_b", "conversation_a", "conversation_b"),
    *("winner", "winner_model_a", "winner_model_b", "winner_tie"),
    *("margin", "score_chosen", "score_rejected", "ranked", "responses", "scores", "ranks"),
}
_VARIABLE_COLUMNS = ("chat_template_kwargs", "input", *TOOL_KEYS)
# These would steer `apply_chat_template` itself, and not reach the template.
_RESERVED_VARIABLES = {
    *("conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length"),
}
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(?=.{0,20}["'](role|content|from|value)["']\s*:)""")


class Record:
    """A row's cells, read as text, messages or numbers. A fault names the row and the column."""

    def __init__(
        self,
        cells: dict[str, Any],
        where: str,
        columns: Columns,
        votes: VoteSettings | None = None,
        strict: bool = True,
    ) -> None:
        """`columns` maps standard names to the file's. None says that the file has no such column."""
        self.where, self.columns, self.votes, self._given = where, columns, votes, cells
        self.strict, self.messages = strict, MessageReader(where, strict)
        self._read: set[str] = set()
        self._renamed = {plain_name(name) for name in mapped_names(columns)}
        self.cells: dict[str, Any] = {}
        for name, cell in cells.items():
            plain = plain_name(name)
            # pandas writes NaN for an empty cell.
            is_free = (
                not (cell is None or cell != cell) and plain not in self._renamed and plain not in columns
            )
            if is_free and (plain == name or plain not in self.cells):
                self.cells[plain] = cell
        for standard, names in columns.items():
            if names is not None and (cell := self._mapped(names)) is not None:
                self.cells[standard] = cell

    def _mapped(self, names: str | list[str]) -> Any:
        if isinstance(names, str):
            return self.named(names, "data.columns")
        cells = [self.named(name, "data.columns") for name in names]
        return "\n\n".join(str(cell) for cell in cells if not is_blank(cell))

    def named(self, name: str, key: str) -> Any:
        """The cell that the recipe's `key` names."""
        self.mark_read(plain_name(name), plain_name(name.split(".")[0]))
        try:
            return look_up(self._given, name)
        except KeyError:
            raise self.fault(
                f"{key} names {name}, but the columns here are {', '.join(self._given)}"
            ) from None

    def holds(self, name: str) -> bool:
        """Whether `named` would find it."""
        try:
            look_up(self._given, name)
        except KeyError:
            return False
        return True

    def mark_read(self, *names: str) -> None:
        self._read.update(names)

    @contextmanager
    def optional(self, name: str) -> Iterator[None]:
        """Without `data.strict`, a fault in a column that the row can do without only leaves it unused."""
        try:
            yield
        except UserError:
            if self.strict:
                raise
            self._read.discard(name)

    @property
    def is_table(self) -> bool:
        return isinstance(self._given, TableRow)

    def has_column(self, name: str) -> bool:
        """Also if this row leaves it empty."""
        if name in self.columns:
            return self.columns[name] is not None
        return name not in self._renamed and name in map(plain_name, self._given)

    def other_columns(self) -> dict[str, Any]:
        """All but the prompt, for reward functions: each as the file spells it, and by its plain name."""
        found = dict(self.cells)
        for name, cell in self._given.items():
            plain = plain_name(name)
            if cell is not None and plain not in self._renamed and self.columns.get(plain) is None:
                found[name.strip()] = cell
                found.setdefault(plain, cell)
        for name, cell in found.items() if getattr(self._given, "has_decimal_commas", False) else ():
            if re.fullmatch(r"\s*[-+]?\d+,\d+\s*", str(cell)):
                converted(Conversion.DECIMAL_COMMAS)
                found[name] = cell.replace(",", ".")
        return {name: cell for name, cell in found.items() if plain_name(name) != "prompt"}

    def unused_columns(self) -> list[str]:
        """Those that hold something that nothing has read."""
        unused = [name for name, cell in self.cells.items() if name not in self._read and not is_blank(cell)]
        return unused + sorted(self.messages.unused)

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self.cells), None)

    def filled(self, *names: str) -> list[str]:
        return [name for name in names if name in self.cells and not is_blank(self.cells[name])]

    def fault(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}.")

    def lacks(self, name: str, advice: str = "") -> UserError:
        hint = "data.columns maps other names"
        if len(self._given) == 1:
            hint += ". Delete any title above the headings"
        return self.fault(f"there is no `{name}` among the columns {', '.join(self._given)}. {hint}{advice}")

    def __getitem__(self, name: str) -> Any:
        if name not in self.cells:
            raise self.lacks(name)
        self._read.add(name)
        return self.cells[name]

    def structure(self, name: str) -> Any:
        """A cell that should hold a list or a mapping, which a table can only spell as text."""
        return parsed(self[name], self.where)

    def text_or_messages(self, name: str) -> Prompt:
        return self.as_text_or_messages(self[name], name)

    def as_text_or_messages(self, cell: Any, name: str) -> Prompt:
        if isinstance(cell, str) and _PRINTED_MESSAGES.match(cell) and self._may_be_printed(name):
            cell = self._printed_messages(cell, name)
        if name in COMPLETION_COLUMNS and type(cell) in (int, float):
            cell = str(cell)
        if isinstance(cell, dict):
            cell = cell.get("messages") or [cell]
        if isinstance(cell, list):  # `datasets` stores messages of mixed shapes as JSON strings.
            cell = [parsed(turn, self.where) for turn in cell]
        if isinstance(cell, list) and cell and all(isinstance(turn, dict) for turn in cell):
            cell = self.messages.messages(cell, name)
        elif not isinstance(cell, str):
            raise self.fault(
                f"`{name}` must be text, or a list of messages that each have a role and a content"
            )
        self._check_characters(cell, name)
        return cell

    def _may_be_printed(self, name: str) -> bool:
        """A file that could hold real lists, and has a plain prompt, means its completions as text."""
        prompt = self.cells.get(self.first_of(*PROMPT_COLUMNS) or "")
        has_plain_prompt = isinstance(prompt, str) and not _PRINTED_MESSAGES.match(prompt)
        return (
            self.is_table or not has_plain_prompt or name not in (*COMPLETION_COLUMNS, "chosen", "rejected")
        )

    def _printed_messages(self, text: str, name: str) -> Any:
        turns = parsed(text, self.where)
        if isinstance(turns, list):
            are_messages = all(
                isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns
            )
            if are_messages:
                converted(Conversion.PRINTED_MESSAGES)
            return turns if are_messages else text
        if self.strict and re.search(r"""["']role["']\s*:|["']from["']\s*:\s*["'](human|system|gpt)""", text):
            raise self.fault(
                f"`{name}` looks like a list of messages that was saved as text, but is not valid JSON or "
                "Python. Save the data as JSON Lines"
            )
        return text

    def _check_characters(self, value: Any, name: str) -> None:
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                is_plain = len(item) == 2 and "content" in item
                item = item["content"] if is_plain else json.dumps(item, ensure_ascii=False, default=str)
            if is_cut(item):
                raise self.fault(
                    f"`{name}` holds half of a character (a lone surrogate), as when an emoji is cut"
                )

    def template_kwargs(self) -> dict[str, Any]:
        """The row's `chat_template_kwargs` and tools. Read its messages first, since they may carry tools."""
        variables: dict[str, Any] = {}
        if not self.messages.tools and self.cells.keys().isdisjoint(_VARIABLE_COLUMNS):
            return variables
        if self.filled("chat_template_kwargs"):
            with self.optional("chat_template_kwargs"):
                variables = self._own_variables()
        request = self.cells["input"] if isinstance(self.cells.get("input"), dict) else {}
        lists = [(name, self[name]) for name in self.filled(*TOOL_KEYS)]
        lists += [("tools", given) for given in (variables.pop("tools", None), self.messages.tools) if given]
        lists += [(name, request[name]) for name in TOOL_KEYS if request.get(name)]
        tools: list[dict[str, Any]] = []
        for name, given in lists:
            if given != "null":
                with self.optional(name):
                    tools += [tool for tool in self.messages.tool_list(given, name) if tool not in tools]
        if variables := variables | ({"tools": tools} if tools else {}):
            self._check_characters(variables, "tools")
        return variables

    def _own_variables(self) -> dict[str, Any]:
        if not isinstance(variables := self.structure("chat_template_kwargs"), dict):
            raise self.fault("`chat_template_kwargs` must be a JSON object")
        variables = {key: value for key, value in variables.items() if value is not None}
        if reserved := variables.keys() & _RESERVED_VARIABLES:
            raise self.fault(
                f"`chat_template_kwargs` sets {min(reserved)}, which is not a template's variable"
            )
        return variables

    def number(self, cell: Any) -> float | None:
        """None unless the cell holds a finite number."""
        text = unicodedata.normalize("NFKC", str(cell)).strip().replace("\u2212", "-")
        # Spreadsheets write 0,5 in many countries. Elsewhere 1,250 could be over a thousand.
        has_commas = getattr(self._given, "has_decimal_commas", False)
        if has_commas or not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            text = re.sub(r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2", text)
        try:
            return number if math.isfinite(number := float(text)) and "_" not in text else None
        except ValueError:
            return None

    def as_number(self, cell: Any, name: str) -> float:
        if (number := self.number(cell)) is None:
            raise self.fault(f"`{name}` must be a number such as 1.5, not {str(cell)[:40]!r}")
        return number


def is_cut(text: str) -> bool:
    """Whether it holds half of a character."""
    return not text.isascii() and _HALF_CHARACTER.search(text) is not None


def mapped_names(columns: Columns) -> list[str]:
    """The file's names in `data.columns`."""
    return [
        name for names in columns.values() for name in ([names] if isinstance(names, str) else names or [])
    ]


def look_up(cells: Mapping[str, Any], name: str) -> Any:
    """A column as a person would name it or, with dots, a key inside one. Raises KeyError."""
    if name in cells:
        return cells[name]
    by_name = {plain_name(key): cell for key, cell in cells.items()}
    first, _, rest = name.partition(".")
    if plain_name(name) in by_name or not rest:
        return by_name[plain_name(name)]
    inner = by_name[plain_name(first)]
    if inner is not None and not isinstance(inner, dict):
        raise KeyError(name)
    return None if inner is None else look_up(inner, rest)
