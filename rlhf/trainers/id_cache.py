"""Token ids kept from when rows were measured. Rendering a batch again can take as long as a GPU's step."""

from array import array
from collections.abc import Callable

from rlhf.models.chat import Fitted
from rlhf.models.packing import Ids

MOST_BYTES = 2**29
# Python's own objects for one text.
OVERHEAD = 160


class IdCache[Row]:
    """Rows that come after it is full are rendered each time that they are used."""

    def __init__(self, fit: Callable[[Row], Fitted | None]) -> None:
        self._fit, self._room = fit, MOST_BYTES
        # Each entry holds its row, so that no other object can take the row's `id`.
        self._kept: dict[int, tuple[Row, list[array[int]]]] = {}

    def fit(self, row: Row) -> Fitted | None:
        found = self._fit(row)
        # An encoder's pair of texts also carries token types.
        if found and self._room > 0 and all(type(ids) is list for ids in found.ids):
            self._kept[id(row)] = row, [array("i", ids) for ids in found.ids]
            self._room -= sum(4 * len(ids) + OVERHEAD for ids in found.ids)
        return found

    def ids(self, row: Row) -> list[Ids]:
        """Of a row that fits."""
        if kept := self._kept.get(id(row)):
            return [ids.tolist() for ids in kept[1]]
        found = self._fit(row)
        assert found is not None
        return found.ids
