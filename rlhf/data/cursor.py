"""The data cursor: which rows make up each batch, and how far a run has got."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import count, groupby, islice

import numpy as np

from rlhf.core.seeds import Purpose


class DataCursor:
    """A position in an endless series of shuffled epochs. A batch may span two, so no row is skipped."""

    def __init__(self, rows: int, batch_size: int, seed: int, groups: Sequence[object] | None = None) -> None:
        """Adjacent rows that are equal in `groups` stay together in each epoch."""
        sizes = [1] * rows if groups is None else [len(list(run)) for _, run in groupby(groups)]
        self._order = lru_cache(maxsize=2)(partial(_shuffled_groups, np.array(sizes), seed))
        self.rows, self.batch_size, self.seed = rows, batch_size, seed
        self.position = 0
        """Rows drawn so far. It is state, since a step may draw more rows than it trains on."""

    def next_batch(self) -> list[int]:
        self.position += self.batch_size
        return self.rows_at(self.position - self.batch_size, self.batch_size)

    def rows_at(self, position: int, size: int) -> list[int]:
        drawn = (divmod(index, self.rows) for index in range(position, position + size))
        return [int(self._order(epoch)[index]) for epoch, index in drawn]

    def state_dict(self) -> dict[str, int]:
        return {"rows": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["rows"]


class GroupedCursor:
    """A position in `grouped_batches`."""

    def __init__(self, groups: Sequence[list[int]], batch_size: int, seed: int) -> None:
        self._from_start = partial(grouped_batches, groups, batch_size, seed)
        self.load_state_dict({"batches": 0})

    def next_batch(self) -> list[int]:
        self._drawn += 1
        return next(self._batches)

    def state_dict(self) -> dict[str, int]:
        return {"batches": self._drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._drawn = state["batches"]
        self._batches = islice(self._from_start(), self._drawn, None)


def grouped_batches(groups: Sequence[list[int]], size: int, seed: int) -> Iterator[list[int]]:
    """Endless shuffled epochs. A batch takes whole groups while they fit, and a larger one is split."""
    batch: list[int] = []
    for epoch in count():
        random = np.random.default_rng([seed, Purpose.GROUP_SPLITS, epoch])
        pieces = [piece for group in groups for piece in _pieces(group, size, random)]
        for index in _shuffled(len(pieces), epoch, seed):
            if len(batch) + len(pieces[index]) > size:
                yield batch
                batch = []
            batch += pieces[index]


def _pieces(group: list[int], size: int, random: np.random.Generator) -> list[list[int]]:
    if len(group) <= size:
        return [group]
    return [piece.tolist() for piece in np.array_split(random.permutation(group), -(-len(group) // size))]


def _shuffled_groups(sizes: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """[rows] An epoch's order, for consecutive groups of these `sizes`."""
    turn_of_group = _shuffled(len(sizes), epoch, seed).argsort()
    return np.repeat(turn_of_group, sizes).argsort(kind="stable")


def _shuffled(rows: int, epoch: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, Purpose.DATA_ORDER, epoch]).permutation(rows)
