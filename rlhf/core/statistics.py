"""Weighted statistics over all processes. Entries of weight 0 may hold anything, NaN included."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from rlhf.parallel.collectives import all_reduce_sum, gather


def weighted(values: Tensor, weights: Tensor) -> Tensor:
    """values × weights, both of one shape, and exactly 0 where the weight is."""
    if values.shape != weights.shape:
        raise ValueError(f"values are {tuple(values.shape)} but their weights are {tuple(weights.shape)}")
    return torch.where(weights > 0, values, 0) * weights


def mean(values: Tensor, weights: Tensor) -> Tensor:
    """A scalar, which is 0 when nothing has weight."""
    return all_reduce_sum(weighted(values, weights)) / all_reduce_sum(weights).clamp(min=1e-12)


def variance(values: Tensor, weights: Tensor) -> Tensor:
    """A scalar: the population variance, so that a single value gives 0."""
    return mean((values - mean(values, weights)).square(), weights)


def group_total(values: Tensor, groups: Tensor) -> Tensor:
    """[batch] For each row, the sum of `values` [batch] over all rows with its id in `groups` [batch]."""
    sums: dict[int, float] = defaultdict(float)
    for group, value in gather(list(zip(groups.tolist(), values.tolist(), strict=True))):
        sums[group] += value
    return values.new_tensor([sums[group] for group in groups.tolist()])


def whiten(values: Tensor, weights: Tensor) -> Tensor:
    """`values` with mean 0 and variance 1, and 0 where the weight is."""
    standard = (values - mean(values, weights)) * torch.rsqrt(variance(values, weights) + 1e-8)
    return torch.where(weights > 0, standard, 0)


def explained_variance(predictions: Tensor, targets: Tensor, weights: Tensor) -> float:
    """1 for perfect predictions, and 0 for constant ones or constant targets."""
    spread, missed = variance(targets, weights), variance(targets - predictions, weights)
    return float(1 - missed / spread) if spread > 0 else 0.0


def mean_metrics(lines: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each key's mean over the lines that have it."""
    names = dict.fromkeys(name for line in lines for name in line)
    return {name: fmean(line[name] for line in lines if name in line) for name in names}
