"""The one reader, behind `rlhf data` and every trainer, with counts of the rows that it leaves out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import TypeVar

from rlhf.data.formats import example_rows, judged_row, prompt_row
from rlhf.data.record import Record
from rlhf.data.rows import CompletionRow, Pair, PromptRow, text_of
from rlhf.data.sources import TRAIN_SPLITS, read_records
from rlhf.errors import UserError
from rlhf.recipe.data import ReadingSettings
from rlhf.terminal import counting, note

T = TypeVar("T")


class RowCounts:
    def __init__(self, unit: str = "rows") -> None:
        self.unit, self.seen = unit, 0
        self.dropped: Counter[str] = Counter()
        self.noted: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def each(self, items: Iterable[T], activity: str) -> Iterator[T]:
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

    def _share(self, count: int) -> str:
        return f"{count:,} of {self.seen:,}"

    def _told(self, what: str) -> str:
        return f"{what}. The first is {self._first[what]}."


def records(
    source: str, settings: ReadingSettings, split: str | None, usual: tuple[str, ...] = TRAIN_SPLITS
) -> Iterator[Record]:
    record = None
    for where, cells in counting(read_records(source, settings, split, usual), "Reading"):
        yield (record := Record(cells, where, settings.columns))
    if record is None:
        raise UserError(f"{source} has no rows.")


def usable_prompts(record: Record, counts: RowCounts) -> list[PromptRow]:
    counts.seen += 1
    row = prompt_row(record)
    if not row.prompt:
        counts.drop("have an empty prompt", row.where)
    return [row] if row.prompt else []


def usable_examples(record: Record, counts: RowCounts) -> list[CompletionRow]:
    counts.seen += 1
    rows = [row for row in example_rows(record) if text_of(row.completions[0]).strip()]
    if not rows:
        counts.drop("have no completion to learn, or none that won", record.where)
    elif not (rows[0].prompt or rows[0].is_document):
        counts.note("have no prompt", record.where)
    return rows


def usable_pairs(record: Record, counts: RowCounts, keep_ties: bool) -> list[Pair]:
    """A ranking of n completions gives n(n − 1)/2 pairs, and from then on the tally counts pairs."""
    row = judged_row(record)
    if len(row.completions) > 2:
        counts.unit = "pairs"
    pairs = []
    for pair in _pairs(row):
        counts.seen += 1
        if pair.chosen == pair.rejected:
            counts.drop("have identical sides", row.where)
        elif pair.tie and not keep_ties:
            counts.drop("are ties", row.where)
        elif pair.margin < 0:
            counts.drop("score the rejected completion above the chosen one", row.where)
        else:
            pairs.append(pair)
            _remark_on(pair, counts)
    return pairs


def _pairs(row: CompletionRow) -> Iterator[Pair]:
    best_first = sorted(range(len(row.completions)), key=row.ranks.__getitem__)
    for better, worse in combinations(best_first, 2):
        margin = row.scores[better] - row.scores[worse] if row.scores else 0.0
        is_tie = row.ranks[better] == row.ranks[worse]
        yield Pair(row.prompt, row.completions[better], row.completions[worse], row.where, margin, is_tie)


def _remark_on(pair: Pair, counts: RowCounts) -> None:
    if pair.tie:
        counts.note("are ties, as soft labels", pair.where)
    if not pair.prompt:
        counts.note("have no prompt", pair.where)
    if pair.margin:
        counts.note("have a margin", pair.where)
    if any(isinstance(completion, str) and not completion.strip() for completion in pair.completions):
        counts.note("have an empty completion", pair.where)
    if any(isinstance(completion, list) and len(completion) > 1 for completion in pair.completions):
        counts.note("part before their last turn", pair.where)
