"""The plain path: a model's own forward pass over padded batches."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.lm.packing import Ids, group_by_length

# Padding of this many tokens costs about as much as one more pass through the model.
PADDING_SLACK = 64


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
