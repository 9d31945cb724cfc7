"""A recipe's training, validation and held-out rows."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np

from rlhf.data.reading import RowCounts, records, usable_examples, usable_pairs, usable_prompts
from rlhf.data.record import Record
from rlhf.data.rows import CompletionRow, Pair, PromptRow, as_messages
from rlhf.data.sources import EVAL_SPLITS
from rlhf.errors import UserError
from rlhf.recipe.data import DataSettings, PairDataSettings
from rlhf.terminal import note

Row = TypeVar("Row", PromptRow, Pair, CompletionRow)
Usable = Callable[[Record, RowCounts], list[Row]]

# Below these, setting rows aside would cost more than it could tell.
MIN_ROWS_TO_HOLD_OUT = 50
MIN_PAIRS_TO_VALIDATE = 300
VALIDATION_PAIRS = (50, 2000)


@dataclass(frozen=True)
class Splits(Generic[Row]):
    train: list[Row]
    eval: list[Row]
    """They report the score, and do nothing else."""
    held_out: bool
    """False when there were too few rows, and `eval` repeats training rows."""
    validation: list[Row] = field(default_factory=list)
    """They pick and calibrate the model."""
    overlap: int = 0
    """Rows of `eval` whose prompt or, without one, whose completion is also among the other rows."""


def read_prompts(settings: DataSettings) -> Splits[PromptRow]:
    return _without_validation(settings, usable_prompts)


def read_held_out_prompts(settings: DataSettings) -> Splits[PromptRow]:
    """The same, where `eval` alone may be given."""
    if settings.train is not None or settings.eval is None:
        return read_prompts(settings)
    held = _read(records(settings.eval, settings, settings.eval_split, EVAL_SPLITS), usable_prompts)[0]
    return _finish(settings, [], [], held)


def read_examples(settings: DataSettings) -> Splits[CompletionRow]:
    return _without_validation(settings, usable_examples)


def read_decided_pairs(settings: DataSettings) -> Splits[Pair]:
    """Without ties, and with none set aside for validation."""
    return _without_validation(settings, partial(usable_pairs, keep_ties=False))


def read_pairs(settings: PairDataSettings) -> Splits[Pair]:
    usable = partial(usable_pairs, keep_ties=settings.ties == "soft")
    train, lots, held = _hold_out(settings, usable)
    if settings.validation is not None:
        validation = _read(records(settings.validation, settings, None, EVAL_SPLITS), usable)[0]
        _report_overlap(validation, "validation", train)
    else:
        train, validation = _parted(train, _for_validation(lots, settings.validation_share))
    return _finish(settings, train, _decided(validation, "validation"), _decided(held, "held-out"))


def _without_validation(settings: DataSettings, usable: Usable[Row]) -> Splits[Row]:
    train, _, held = _hold_out(settings, usable)
    return _finish(settings, train, [], held)


def _read(
    found: Iterator[Record], usable: Usable[Row], split_by: str | None = None
) -> tuple[list[Row], np.ndarray]:
    """The usable rows, and the lot of each."""
    rows: list[Row] = []
    lots, counts = [], RowCounts()
    for record in found:
        if own := usable(record, counts):
            # A ranking's pairs share their completions, so they stay together.
            lots += [_lot(_split_key(record, own[0], split_by))] * len(own)
            rows += own
    counts.report()
    return rows, np.array(lots)


def _hold_out(settings: DataSettings, usable: Usable[Row]) -> tuple[list[Row], np.ndarray, list[Row]]:
    """The rows that are not held out, their lots, and the rows that are."""
    if settings.train is None:
        raise UserError("The recipe has no data. Give it with --data.train=FILE.")
    rows, lots = _read(records(settings.train, settings, settings.train_split), usable, settings.split_by)
    if settings.eval is not None or settings.eval_split is not None:
        held = records(settings.eval or settings.train, settings, settings.eval_split, EVAL_SPLITS)
        return rows, lots, _read(held, usable)[0]
    is_held = lots < settings.held_out
    if settings.held_out > 0 and not is_held.any():  # With few groups, none may fall below the share.
        is_held = lots == lots.min()
    if len(rows) < MIN_ROWS_TO_HOLD_OUT or is_held.all():
        return rows, lots, []
    train, held_rows = _parted(rows, is_held)
    return train, lots[~is_held], held_rows


def _for_validation(lots: np.ndarray, share: float) -> np.ndarray:
    """[pairs] Whole groups from the top of the range of lots, the other end from the held-out ones."""
    if share == 0 or len(lots) < MIN_PAIRS_TO_VALIDATE:
        return np.zeros(len(lots), bool)
    wanted = int(np.clip(share * len(lots), *VALIDATION_PAIRS))
    chosen = lots >= np.sort(lots)[-wanted]
    return chosen & (chosen.mean() <= max(0.5, share + 0.1))


def _decided(pairs: list[Pair], name: str) -> list[Pair]:
    counts = RowCounts(f"{name} pairs")
    for pair in counts.each(pairs, "Reading"):
        if pair.tie:
            counts.drop("are ties, which have no right answer to test", pair.where)
    counts.report()
    return [pair for pair in pairs if not pair.tie]


def _finish(settings: DataSettings, train: list[Row], validation: list[Row], held: list[Row]) -> Splits[Row]:
    if not held:
        note("No rows are held out, so evaluation repeats training rows. Give others with data.eval.")
        decided = [row for row in train if not (isinstance(row, Pair) and row.tie)] or train
        return Splits(train, decided[: settings.max_eval_rows], False, validation)
    if len(held) > settings.max_eval_rows:
        note(
            f"Using the first {settings.max_eval_rows:,} of {len(held):,} held-out rows (data.max_eval_rows)."
        )
        held = held[: settings.max_eval_rows]
    overlap = _report_overlap(held, "held-out", chain(train, validation))
    return Splits(train, held, True, validation, overlap)


def _report_overlap(rows: list[Row], name: str, others: Iterable[Row]) -> int:
    marks = {mark for row in rows for mark in _marks(row)}
    met = {mark for row in others for mark in _marks(row) if mark in marks}
    if overlap := [row for row in rows if not met.isdisjoint(_marks(row))]:
        note(
            f"{len(overlap):,} of {len(rows):,} {name} rows overlap with training: their prompt or, without "
            f"one, a completion is there too. That flatters the model. The first is {overlap[0].where}."
        )
    return len(overlap)


def _marks(row: PromptRow | Pair | CompletionRow) -> Iterator[tuple[str, ...]]:
    for text in row.completions if not (isinstance(row, PromptRow) or row.prompt) else [row.prompt]:
        yield tuple(turn["content"] for turn in as_messages(text))


def _split_key(record: Record, row: PromptRow | Pair | CompletionRow, column: str | None) -> Any:
    """The prompt or, without one, the completions."""
    if column is not None:
        return str(record.named(column, "data.split_by"))
    return row.completions if not (isinstance(row, PromptRow) or row.prompt) else as_messages(row.prompt)


def _lot(key: Any) -> float:
    """A number in [0, 1) that depends on `key` alone, so that every stage holds out the same rows."""
    digest = hashlib.sha256(_CANONICAL.encode(key).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _parted(rows: list[Row], marked: np.ndarray) -> tuple[list[Row], list[Row]]:
    """The rows that are not marked, and those that are."""
    return [rows[at] for at in np.flatnonzero(~marked)], [rows[at] for at in np.flatnonzero(marked)]


_CANONICAL = json.JSONEncoder(sort_keys=True, default=str)
