"""Counts of what happened to rows, so that none is dropped or cut in silence."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rlhf.errors import UserError
from rlhf.terminal import counting, note

T = TypeVar("T")


class Tally:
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
