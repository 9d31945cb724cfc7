"""Which rows make up each step."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count

import numpy as np

from rlhf.core.seeds import Purpose


def batch_rows(rows: int, size: int, step: int, seed: int) -> list[int]:
    """Batch `step` of an endless series of shuffled epochs. A batch may span epochs, so no row is skipped."""
    places = (divmod(place, rows) for place in range(step * size, (step + 1) * size))
    return [int(_shuffled(rows, epoch, seed)[index]) for epoch, index in places]


def grouped_batches(groups: Sequence[list[int]], size: int, seed: int) -> Iterator[list[int]]:
    """The same for rows in groups. A batch takes whole groups while they fit, and a larger one is split."""
    batch: list[int] = []
    for epoch in count():
        random = np.random.default_rng([seed, Purpose.GROUP_SPLITS, epoch])
        pieces = [piece for group in groups for piece in _pieces(group, size, random)]
        for place in _shuffled(len(pieces), epoch, seed):
            if len(batch) + len(pieces[place]) > size:
                yield batch
                batch = []
            batch += pieces[place]


def _pieces(group: list[int], size: int, random: np.random.Generator) -> list[list[int]]:
    if len(group) <= size:
        return [group]
    return [piece.tolist() for piece in np.array_split(random.permutation(group), -(-len(group) // size))]


@lru_cache(maxsize=2)
def _shuffled(rows: int, epoch: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, Purpose.DATA_ORDER, epoch]).permutation(rows)
