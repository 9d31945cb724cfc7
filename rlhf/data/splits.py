"""A recipe's training and held-out rows. A row that is left out is counted and reported."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rlhf.data.files import read_records
from rlhf.data.layouts import Record, pair_row, prompt_row
from rlhf.data.rows import PromptRow, ReplyRow, as_messages
from rlhf.errors import UserError
from rlhf.recipe.schema import DataSettings
from rlhf.terminal import note

Row = TypeVar("Row", PromptRow, ReplyRow)
Kept = TypeVar("Kept")

# Below this, holding rows out would cost more than it could tell.
MIN_ROWS_TO_HOLD_OUT = 50


@dataclass(frozen=True)
class Splits(Generic[Row]):
    train: list[Row]
    eval: list[Row]
    held_out: bool
    """False when there were too few rows, and `eval` repeats training rows."""


def read_rows(path: str, layout: Callable[[Record], Row], columns: Mapping[str, str | None]) -> list[Row]:
    rows = [layout(Record(cells, where, columns)) for where, cells in read_records(path)]
    if not rows:
        raise UserError(f"{path} has no rows.")
    return rows


def keep(rows: Sequence[Row], results: Sequence[Kept | None], problem: str) -> list[Kept]:
    """The results that are not None. The rest are reported as having `problem`."""
    dropped = [row.where for row, result in zip(rows, results, strict=True) if result is None]
    if len(dropped) == len(rows):
        raise UserError(
            f"No usable row is left: {len(rows)} of {len(rows)} {problem}. The first is {dropped[0]}."
        )
    if dropped:
        note(f"Left out {len(dropped):,} of {len(rows):,} rows that {problem}. The first is {dropped[0]}.")
    return [result for result in results if result is not None]


def read_pairs(settings: DataSettings) -> Splits[ReplyRow]:
    def read(path: str) -> list[ReplyRow]:
        rows = read_rows(path, pair_row, settings.columns)
        distinct = [row if row.replies[0] != row.replies[1] else None for row in rows]
        return keep(rows, distinct, "have identical sides")

    return _split(settings, read)


def read_prompts(settings: DataSettings) -> Splits[PromptRow]:
    def read(path: str) -> list[PromptRow]:
        rows = read_rows(path, prompt_row, settings.columns)
        return keep(rows, [row if row.prompt else None for row in rows], "have an empty prompt")

    return _split(settings, read)


def _split(settings: DataSettings, read: Callable[[str], list[Row]]) -> Splits[Row]:
    if settings.train is None:
        raise UserError("The recipe has no data. Give it with --data.train=FILE.")
    rows = read(settings.train)
    if settings.eval is not None:
        return Splits(rows, read(settings.eval)[: settings.max_eval_rows], held_out=True)
    train: list[Row] = []
    held: list[Row] = []
    for row in rows:
        (held if _lot(row) < settings.held_out else train).append(row)
    if len(rows) >= MIN_ROWS_TO_HOLD_OUT and train and held:
        return Splits(train, held[: settings.max_eval_rows], held_out=True)
    note("No rows are held out, so evaluation repeats training rows. Give others with data.eval.")
    return Splits(rows, rows[: settings.max_eval_rows], held_out=False)


def _lot(row: PromptRow | ReplyRow) -> float:
    """A number in [0, 1) that depends on the prompt alone or, without one, on the replies."""
    identity = row.replies if isinstance(row, ReplyRow) and not row.prompt else as_messages(row.prompt)
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48
