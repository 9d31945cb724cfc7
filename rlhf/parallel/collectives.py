"""Sums, gathers and shards over all processes. With one process they return what they are given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def process_index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def wait_for_all() -> None:
    if process_count() > 1:
        dist.barrier()


def own_shard(size: int) -> range:
    """This process's indices in a global batch. Shards are consecutive and differ by at most one."""
    index, count = process_index(), process_count()
    return range(size * index // count, size * (index + 1) // count)


def balance_by_tokens(costs: Sequence[int]) -> range:
    """The same, with shards of nearly equal cost. None is empty while there are enough rows."""
    index, count = process_index(), process_count()
    if count == 1 or len(costs) <= count:
        return own_shard(len(costs))
    so_far, cuts = np.cumsum([0, *costs]), [0]
    for left in range(count, 1, -1):
        fair = so_far[cuts[-1]] + (so_far[-1] - so_far[cuts[-1]]) / left
        cuts.append(int(np.clip(np.abs(so_far - fair).argmin(), cuts[-1] + 1, len(costs) - left + 1)))
    return range(*[*cuts, len(costs)][index : index + 2])


def all_reduce_sum(values: Tensor) -> Tensor:
    """The sum of `values` (any shape) over its elements and over processes, as a scalar."""
    result = values.detach().sum(dtype=torch.float64)
    if process_count() > 1:
        dist.all_reduce(result)
    return result.float()


def gather[T](items: list[T]) -> list[T]:
    """Every process's items, in the order of the processes."""
    if process_count() == 1:
        return items
    shards: list[Any] = [None] * process_count()
    dist.all_gather_object(shards, items)
    return [item for shard in shards for item in shard]


class Passes:
    """Runs the forward passes of unsharded models, where a process need not keep in step with the others."""

    sharded = False

    def run[T](self, work: Callable[[], T]) -> T:
        """One forward pass. Only inside `work` may weights be read, and it returns tensors."""
        return work()

    def evenly[T](self, parts: Sequence[T], idle: Callable[[], object]) -> Iterable[T]:
        """`parts`, each of which the caller gives one pass. `idle` is such a pass that changes nothing."""
        return parts
