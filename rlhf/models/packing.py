"""Batches of token ids: packed as a prefix tree, so that no prefix is computed twice, or else padded."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Ids = list[int]

# Padding of this many tokens costs about as much as one more pass through the model.
PADDING_SLACK = 64


@dataclass(frozen=True)
class Branch:
    """A run of packed tokens, and the prefix that they attend to."""

    path: np.ndarray
    """[length] The index in the pack of each token of one sequence."""
    shared: int
    """How many of them an earlier branch put there. The rest are this branch's own."""


@dataclass(frozen=True)
class PrefixTree:
    """Sequences in one flat row of tokens, in which a shared prefix stands once."""

    ids: np.ndarray
    """[tokens] One token for each distinct prefix."""
    positions: np.ndarray
    """[tokens] Each token's position in its sequences."""
    paths: list[np.ndarray]
    """For each sequence, in the order given, the index in the pack of each of its tokens."""
    branches: list[Branch]


def pack(sequences: Sequence[Ids]) -> PrefixTree:
    # In sorted order, no earlier sequence shares more with this one than the one just before it.
    ids: Ids = []
    positions: Ids = []
    branches: list[Branch] = []
    previous: Ids = []
    path = np.zeros(0, dtype=np.int64)
    paths = [path] * len(sequences)
    for row in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[row]
        shared = common_length(previous, sequence)
        path = np.concatenate([path[:shared], len(ids) + np.arange(len(sequence) - shared)])
        if branches and shared == len(previous):  # It continues the last branch, as a later turn does.
            branches[-1] = Branch(path, branches[-1].shared)
        elif shared < len(sequence):
            branches.append(Branch(path, shared))
        ids += sequence[shared:]
        positions += range(shared, len(sequence))
        paths[row], previous = path, sequence
    return PrefixTree(np.array(ids), np.array(positions), paths, branches)


def common_length(first: Ids, second: Ids) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def computed_tokens(sequences: Sequence[Ids], shares: bool, before: Ids | None = None) -> int:
    """If the model `shares` prefixes, those that a sequence has in common with the one before count once."""
    neighbours = zip([before or [], *sequences], sequences, strict=False)
    return sum(len(ids) - (common_length(last, ids) if shares else 0) for last, ids in neighbours)


def split_by_budget(groups: Sequence[Sequence[Ids]], budget: int, shares: bool = True) -> list[list[int]]:
    """Indices of `groups`, in micro-batches of at most `budget` computed tokens.

    A group stays whole, even if it alone is over the budget. If the model `shares` prefixes, like groups go
    together and a shared token counts once.
    """
    batches: list[list[int]] = []
    used = 0
    previous: Ids = []
    for index in sorted(range(len(groups)), key=lambda i: groups[i][0] if shares else [len(groups[i][0])]):
        group = groups[index]
        if not batches or used + computed_tokens(group, shares, previous) > budget:
            batches.append([])
            used, previous = 0, []
        batches[-1].append(index)
        used += computed_tokens(group, shares, previous)
        previous = group[-1]
    return batches


def group_by_length(lengths: Sequence[int], slack: int) -> list[list[int]]:
    """Indices of `lengths`, longest first, in groups that each need at most `slack` cells of padding."""
    groups: list[list[int]] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if groups:
            padding += lengths[groups[-1][0]] - lengths[index]
        if not groups or padding > slack:
            groups.append([])
            padding = 0
        groups[-1].append(index)
    return groups


def pad(sequences: Sequence[Ids], pad_id: int, device: torch.device, left: bool = False) -> dict[str, Tensor]:
    """`input_ids` and `attention_mask`, both [batch, longest]. The mask comes from lengths, not from ids."""
    rows, side = [torch.tensor(ids) for ids in sequences], "left" if left else "right"
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id, padding_side=side)
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side=side)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def run_padded(
    forward: Callable[[dict[str, Tensor]], Tensor],
    sequences: Sequence[Ids],
    pad_id: int,
    device: torch.device,
    at_once: bool,
) -> list[Tensor]:
    """Each sequence's row of `forward`, which is given right-padded batches of like length.

    A sharded model takes them `at_once`, since every process must call it as often.
    """
    results: dict[int, Tensor] = {}
    for rows in group_by_length([len(ids) for ids in sequences], sys.maxsize if at_once else PADDING_SLACK):
        output = forward(pad([sequences[row] for row in rows], pad_id, device))
        results.update(zip(rows, output.unbind(), strict=True))
    return [results[row] for row in range(len(sequences))]
