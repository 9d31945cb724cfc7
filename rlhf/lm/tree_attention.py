"""Attention over a prefix tree: each branch's own tokens against its own path."""

import numpy as np
import torch
from torch import Tensor

from rlhf.lm.attention import Layer, attend, causal_mask
from rlhf.lm.packing import PrefixTree, group_by_length

# Padding of this many tokens costs about as much as one more attention call.
PADDING_SLACK = 96


class TreeAttention:
    """Branches of like length run as one batch, so no mask spans the pack and few calls are made."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        query_blocks, key_blocks = [], []
        self._query_positions: list[Tensor] = []
        self._key_shapes: list[tuple[int, int]] = []
        output_places = np.zeros(len(tree.ids), dtype=np.int64)
        filled = 0
        own_lengths = [len(branch.path) - branch.shared for branch in tree.branches]
        for members in group_by_length(own_lengths, PADDING_SLACK):
            branches = [tree.branches[member] for member in members]
            owned = [branch.path[branch.shared :] for branch in branches]
            queries, keys = _pad(owned), _pad([branch.path for branch in branches])
            for own in owned:
                output_places[own] = filled + np.arange(len(own))
                filled += queries.shape[1]
            query_blocks.append(queries.ravel())
            key_blocks.append(keys.ravel())
            self._query_positions.append(torch.as_tensor(tree.positions[queries], device=device))
            self._key_shapes.append((keys.shape[0], keys.shape[1]))

        self._query_places = torch.as_tensor(np.concatenate(query_blocks), device=device)
        self._key_places = torch.as_tensor(np.concatenate(key_blocks), device=device)
        self._output_places = torch.as_tensor(output_places, device=device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Query [tokens, heads, size], key and value [tokens, kv heads, size] → [tokens, heads, size]."""
        if layer.window not in self._masks:
            self._masks[layer.window] = [
                causal_mask(positions, torch.arange(keys, device=key.device)[None], layer.window, key.dtype)
                for positions, (_, keys) in zip(self._query_positions, self._key_shapes, strict=True)
            ]
        query_shapes = [(positions.shape[0], positions.shape[1]) for positions in self._query_positions]
        batches = zip(
            _blocks(query, self._query_places, query_shapes),
            _blocks(key, self._key_places, self._key_shapes),
            _blocks(value, self._key_places, self._key_shapes),
            self._masks[layer.window],
            strict=True,
        )
        outputs = [attend(*batch, layer).transpose(1, 2).flatten(0, 1) for batch in batches]
        return torch.cat(outputs).index_select(0, self._output_places)


def _pad(paths: list[np.ndarray]) -> np.ndarray:
    """[paths, longest] Each path with its last place repeated, which lies past what its queries can see."""
    longest = max(map(len, paths))
    return np.stack([path[np.minimum(np.arange(longest), len(path) - 1)] for path in paths])


def _blocks(states: Tensor, places: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """[tokens, heads, size] → a [branches, heads, length, size] block for each shape."""
    # One gather and one split: a slice for each block would each fill a whole gradient with zeros.
    blocks = states.index_select(0, places).split([count * length for count, length in shapes])
    return [block.unflatten(0, shape).transpose(1, 2) for block, shape in zip(blocks, shapes, strict=True)]
