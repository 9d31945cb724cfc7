"""Sums and lists over all processes. With one process they return what they are given."""

from typing import Any, TypeVar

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
