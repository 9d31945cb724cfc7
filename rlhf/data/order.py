"""Which rows make up each step."""

from functools import lru_cache

import numpy as np

from rlhf.core.seeds import Purpose


def batch_rows(rows: int, size: int, step: int, seed: int) -> list[int]:
    """Batch `step` of an endless series of shuffled epochs. A batch may span epochs, so no row is skipped."""
    places = (divmod(place, rows) for place in range(step * size, (step + 1) * size))
    return [int(_shuffled(rows, epoch, seed)[index]) for epoch, index in places]


@lru_cache(maxsize=2)
def _shuffled(rows: int, epoch: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, Purpose.DATA_ORDER, epoch]).permutation(rows)
