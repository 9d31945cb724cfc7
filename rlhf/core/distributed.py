"""Sums and lists over all processes. With one process they return what they are given."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def process_index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def wait_for_all() -> None:
    if process_count() > 1:
        dist.barrier()


def own_share(size: int) -> range:
    """This process's places in a global batch. Shares are consecutive and differ by at most one."""
    index, count = process_index(), process_count()
    return range(size * index // count, size * (index + 1) // count)


def share_by_cost(costs: Sequence[int]) -> range:
    """The same, with shares of nearly equal cost. None is empty while there are enough places."""
    index, count = process_index(), process_count()
    if count == 1 or len(costs) <= count:
        return own_share(len(costs))
    so_far, cuts = np.cumsum([0, *costs]), [0]
    for left in range(count, 1, -1):
        fair = so_far[cuts[-1]] + (so_far[-1] - so_far[cuts[-1]]) / left
        cuts.append(int(np.clip(np.abs(so_far - fair).argmin(), cuts[-1] + 1, len(costs) - left + 1)))
    return range(*[*cuts, len(costs)][index : index + 2])


def total(values: Tensor) -> Tensor:
    """The sum of `values` (any shape) over its cells and over processes, as a scalar."""
    result = values.detach().sum(dtype=torch.float64)
    if process_count() > 1:
        dist.all_reduce(result)
    return result.float()


def gather(items: list[T]) -> list[T]:
    """Every process's items, in the order of the processes."""
    if process_count() == 1:
        return items
    shares: list[Any] = [None] * process_count()
    dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]
