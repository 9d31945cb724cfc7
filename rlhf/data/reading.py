"""The one reader, behind `rlhf data` and every trainer, with counts of the rows that it leaves out."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, combinations, filterfalse
from statistics import fmean
from typing import Any, Generic, NamedTuple

from rlhf.data.conversions import Conversion, converted
from rlhf.data.feedback import Tally, find_judgement, is_liked, rating_column, thumb_or_rating
from rlhf.data.formats import (
    completion_row,
    dialogue_prompt,
    example_rows,
    is_document,
    judged_row,
    plain_pair,
    prompt_row,
    required_judgement,
)
from rlhf.data.record import COMPLETION_COLUMNS, DIALOGUE_COLUMNS, Record
from rlhf.data.rows import CompletionRow, Pair, PromptRow, Row, as_messages, text_of, written_text
from rlhf.data.sources import TRAIN_SPLITS, read_records
from rlhf.errors import UserError
from rlhf.recipe.data import ReadingSettings
from rlhf.terminal import counting, note

COMPARED_COMPLETIONS = 8
UNUSED_COLUMNS_SHOWN = 20
_SUMMARY_ROWS = ("", "total", "totals", "grand total", "sum", "average", "mean")
_CANONICAL = json.JSONEncoder(sort_keys=True, default=str)


class RowCounts:
    """How many rows were seen, left out or kept with a remark, and where the first of each was."""

    def __init__(self, unit: str = "rows") -> None:
        self.unit, self.seen = unit, 0
        self.dropped: Counter[str] = Counter()
        self.noted: Counter[str] = Counter()
        self.unused_columns: dict[str, None] = {}
        self.tallies: Counter[Tally] = Counter()
        """How many rows got each set of votes, ties included."""
        self._first: dict[str, str] = {}

    def each[T](self, items: Iterable[T], activity: str) -> Iterator[T]:
        """`items`, counted, and with a progress bar if they take a while."""
        for item in counting(items, activity):
            self.seen += 1
            yield item

    def drop(self, problem: str, where: str) -> None:
        """`problem` completes "rows that …"."""
        self.dropped[problem] += 1
        self._first.setdefault(problem, where)

    def note(self, remark: str, where: str) -> None:
        """The same for a row that is kept."""
        self.noted[remark] += 1
        self._first.setdefault(remark, where)

    def note_unused(self, record: Record) -> None:
        """Call it once the record has been read."""
        self.unused_columns.update(dict.fromkeys(record.unused_columns()))

    @property
    def kept(self) -> int:
        return self.seen - self.dropped.total()

    def report(self) -> None:
        if self.seen and not self.kept:
            problems = [
                f"{self._share(count)} {self._told(problem)}" for problem, count in self.dropped.items()
            ]
            raise UserError(f"No usable row is left: {' '.join(problems)}")
        for problem, count in self.dropped.items():
            note(f"Left out {self._share(count)} {self.unit} that {self._told(problem)}")
        for remark, count in self.noted.items():
            note(f"Kept {self._share(count)} {self.unit} that {self._told(remark)}")
        if names := list(self.unused_columns):
            more = len(names) - UNUSED_COLUMNS_SHOWN
            listed = ", ".join(names[:UNUSED_COLUMNS_SHOWN]) + f" and {more:,} more" * (more > 0)
            note(f"Unused columns, which the model does not see: {listed}.")

    def _share(self, count: int) -> str:
        return f"{count:,} of {self.seen:,}"

    def _told(self, what: str) -> str:
        return f"{what}. The first is {self._first[what]}."


def records(
    source: str, settings: ReadingSettings, split: str | None, usual: tuple[str, ...] = TRAIN_SPLITS
) -> Iterator[Record]:
    # A row may lack an annotator's column, but one that no row has is a mistake.
    record, unseen = None, settings.votes.columns if settings.votes else []
    for where, cells in counting(read_records(source, settings, split, usual), "Reading"):
        yield (record := Record(cells, where, settings.columns, settings.votes, settings.strict))
        unseen = list(filterfalse(record.holds, unseen))
    if record is None:
        raise UserError(f"{source} has no rows.")
    for name in unseen:
        record.named(name, "data.votes")


class Group(NamedTuple, Generic[Row]):
    """The rows that one record gave. They go to the same split."""

    rows: list[Row]
    split_hash: float


def stable_hash(key: Any) -> float:
    """A number in [0, 1) that depends on `key` alone, so that every stage picks the same rows."""
    digest = hashlib.sha256(_CANONICAL.encode(key).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def prompt_key(row: PromptRow | Pair | CompletionRow) -> Any:
    """The prompt or, without one, the completions."""
    return row.completions if not (isinstance(row, PromptRow) or row.prompt) else as_messages(row.prompt)


def grouped(
    found: Iterable[Record], usable: Callable[[Record], list[Row]], counts: RowCounts, split_by: str | None
) -> Iterator[Group[Row]]:
    """The usable rows of each record that has any."""
    for record in found:
        key: Any = None if split_by is None else str(record.named(split_by, "data.split_by"))
        seen = counts.seen
        try:
            rows = usable(record)
        except UserError as error:
            if record.strict:
                raise
            converted(Conversion.UNREADABLE)
            counts.seen, rows = seen + 1, []
            counts.drop("cannot be read", str(error).removesuffix("."))
        if rows:
            counts.note_unused(record)
            if key is None and record.strict and isinstance(rows[0], PromptRow):
                key = dialogue_prompt(record)  # Then SFT and RL hold out the same rows.
            yield Group(rows, stable_hash(prompt_key(rows[0]) if key is None else key))


def prompt_groups(
    found: Iterable[Record], counts: RowCounts, split_by: str | None = None
) -> Iterator[Group[PromptRow]]:
    def usable(record: Record) -> list[PromptRow]:
        counts.seen += 1
        row = prompt_row(record)
        if row.prompt and (row.text is None or row.text or len(row.prompt) > 2):
            return [row]
        counts.drop("have an empty prompt", row.where)
        return []

    return grouped(found, usable, counts, split_by)


def example_groups(
    found: Iterable[Record], counts: RowCounts, split_by: str | None = None, min_rating: float | None = None
) -> list[Group[CompletionRow]]:
    """The examples for SFT. Where any rows have thumbs, only those with a thumb up are kept."""
    verdicts: dict[str, bool | None] = {}

    def usable(record: Record) -> list[CompletionRow]:
        counts.seen += 1
        judgement = find_judgement(record)
        if judgement is None and not is_document(record):
            verdicts[record.where] = is_liked(record, min_rating)
        if verdicts.get(record.where) is False:
            converted(Conversion.THUMBS)
            counts.drop(
                "have a thumb down" if min_rating is None else "are not rated highly enough", record.where
            )
            return []
        rows = [row for row in example_rows(record, judgement) if written_text(row.completions[0]).strip()]
        if not rows:
            counts.drop("have no completion to learn, or none that won", record.where)
        elif not (rows[0].context or rows[0].is_document):
            counts.note("have no prompt", record.where)
        return rows

    groups, kept = list(grouped(found, usable, counts, split_by)), []
    has_thumbs = any(verdict is not None for verdict in verdicts.values())
    for group in groups:
        if has_thumbs and verdicts.get(group.rows[0].where, True) is None:
            converted(Conversion.THUMBS)
            counts.drop("have no thumb, as others do", group.rows[0].where)
        else:
            kept.append(group)
    return kept


def rated_groups(
    found: Iterable[Record], counts: RowCounts, split_by: str | None = None, *, column: str
) -> Iterator[Group[CompletionRow]]:
    """Completions with the thumb or the rating in `column`."""

    def usable(record: Record) -> list[CompletionRow]:
        counts.seen += 1
        if (rating := thumb_or_rating(record, column)) is None:
            counts.drop(f"have no `{column}`", record.where)
            return []
        row = replace(completion_row(record), rating=rating)
        is_empty = not written_text(row.completions[0]).strip()
        if is_empty and text_of(row.prompt).strip(" :").lower() in _SUMMARY_ROWS:
            counts.drop("hold a total, or nothing, and no completion", row.where)
            return []
        if not row.prompt:
            counts.note("have no prompt", row.where)
        if is_empty:
            counts.note("have an empty completion", row.where)
        return [row]

    return grouped(found, usable, counts, split_by)


def rated_by(found: Iterator[Record]) -> tuple[str | None, Iterator[Record]]:
    """The column of thumbs or ratings, unless the records compare completions, and those records again."""
    opening = []
    for record in found:
        opening.append(record)
        try:
            if find_judgement(record) is not None:
                break
        except UserError:  # It compares completions, and its fault comes up when it is read as a pair.
            break
        if column := rating_column(record):
            return column, chain(opening, found)
        if not record.first_of(*COMPLETION_COLUMNS, *DIALOGUE_COLUMNS):
            break
    return None, chain(opening, found)


def pair_groups(
    found: Iterable[Record], counts: RowCounts, split_by: str | None = None, keep_ties: bool = False
) -> Iterator[Group[Pair]]:
    """A ranking of n completions gives n(n − 1)/2 pairs, and from then on the counts are of pairs."""

    def usable(record: Record) -> list[Pair]:
        if plain := plain_pair(record):
            counts.seen += 1
            return [plain]
        judgement = required_judgement(record)
        row, pairs = judged_row(record, judgement), []
        if len(row.completions) > 2:
            counts.unit = "pairs"
        if judgement.tally is not None:
            counts.tallies[judgement.tally] += 1
        for pair in _pairs(row, judgement.is_margin):
            counts.seen += 1
            if pair.chosen == pair.rejected:
                counts.drop("have identical sides", row.where)
            elif judgement.tally == (0, 0, 0):
                counts.drop("have no votes", row.where)
            elif pair.tie and not keep_ties:
                counts.drop("are ties", row.where)
            elif min(pair.margin, pair.score_gap) < 0:
                counts.drop("score the rejected completion above the chosen one", row.where)
            else:
                pairs.append(pair)
                _remark_on(pair, counts)
        return pairs

    return grouped(found, usable, counts, split_by)


def paired(groups: Iterable[Group[CompletionRow]], counts: RowCounts) -> list[Group[Pair]]:
    """For DPO, the pairs among each prompt's rated completions. One that is rated twice takes its mean."""
    by_prompt: dict[str, dict[str, list[Group[CompletionRow]]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        row = group.rows[0]
        by_prompt[repr((as_messages(row.prompt), row.template_kwargs))][repr(row.completions)].append(group)
    found = []
    for by_completion in by_prompt.values():
        rated = [
            (-fmean(group.rows[0].rating or 0 for group in same), same) for same in by_completion.values()
        ]
        rated.sort(key=lambda item: item[0])
        # Many completions are spread over small sets, so that the pairs do not grow as their square.
        sets = math.ceil(len(rated) / COMPARED_COMPLETIONS)
        for members in (rated[start::sets] for start in range(sets)):
            first = members[0][1][0]
            completions = [same[0].rows[0].completions[0] for _, same in members]
            ranking = replace(
                first.rows[0], completions=completions, ranks=tuple(rank for rank, _ in members)
            )
            if pairs := [pair for pair in _pairs(ranking, False) if not pair.tie]:
                found.append(Group(pairs, first.split_hash))
                continue
            for group in chain.from_iterable(same for _, same in members):
                counts.drop(
                    "have no differently rated completion of their prompt, as DPO needs", group.rows[0].where
                )
    return found


def _pairs(row: CompletionRow, is_margin: bool) -> Iterator[Pair]:
    best_first = sorted(range(len(row.completions)), key=row.ranks.__getitem__)
    for better, worse in combinations(best_first, 2):
        gap = row.scores[better] - row.scores[worse] if row.scores else 0.0
        yield Pair(
            row.prompt,
            row.completions[better],
            row.completions[worse],
            row.where,
            margin=gap if is_margin else 0.0,
            tie=row.ranks[better] == row.ranks[worse],
            template_kwargs=row.template_kwargs,
            score_gap=0.0 if is_margin else gap,
        )


def _remark_on(pair: Pair, counts: RowCounts) -> None:
    if pair.tie:
        counts.note("are ties, as soft labels", pair.where)
    if not pair.prompt:
        counts.note("have no prompt", pair.where)
    if pair.margin:
        counts.note("have a margin", pair.where)
    if any(not written_text(completion).strip() for completion in pair.completions):
        counts.note("have an empty completion", pair.where)
    if any(isinstance(completion, list) and len(completion) > 1 for completion in pair.completions):
        counts.note("part before their last turn", pair.where)
