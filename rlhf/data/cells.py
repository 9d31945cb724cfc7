"""What all readers share: column names, limits on a row, and structure that was saved as text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rlhf.errors import UserError

Records = Iterator[tuple[str, Any]]
"""Each record of a source, with where it is."""

MAX_ROW_CHARACTERS = 10_000_000
MAX_DEPTH = 64
# NumPy prints an array's items with no commas between them.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|}\s+{""")


class TableRow(dict[str, Any]):
    """A row of a CSV file or a spreadsheet, whose cells can hold nothing but text."""

    has_decimal_commas = False


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Column names match in any case, and with spaces or hyphens for underscores."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None or cell in ([], {})


def check_size(characters: int, where: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{where}: this row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")


def check_limits(row: Any, where: str) -> None:
    """Refuses a row that is too long, or so deeply nested that copying it would overflow the stack."""
    level, characters = [row], 0
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict | list | tuple):
                inner += value.values() if isinstance(value, dict) else value
        if not (level := inner):
            return check_size(characters, where)
    raise UserError(f"{where}: this row is nested more than {MAX_DEPTH} levels deep.")


def parsed(cell: Any, where: str) -> Any:
    """The list or mapping that a string spells in JSON, or as Python prints it. Anything else stays."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):
                printed = ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", text))
            value = json.loads(json.dumps(printed))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return cell
    check_limits(value, where)
    return value
