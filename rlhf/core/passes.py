"""How a process calls its models. `core.sharding` has the form for models that it holds only a share of."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Passes:
    """For whole models, where a process need not keep in step with the others."""

    sharded = False

    def run(self, work: Callable[[], T]) -> T:
        """One forward pass. Only inside `work` may weights be read, and it returns tensors."""
        return work()

    def evenly(self, parts: Sequence[T], idle: Callable[[], object]) -> Iterable[T]:
        """`parts`, each of which the caller gives one pass. `idle` is such a pass that changes nothing."""
        return parts
