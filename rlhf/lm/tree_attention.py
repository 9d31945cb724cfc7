"""Attention over a prefix tree: each branch's own tokens against its own path."""

from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from rlhf.lm.attention import Layer, attend, causal_mask
from rlhf.lm.packing import Branch, PrefixTree

# Padding of this many scores for each head costs about as much as one more attention call.
PADDING_SLACK = {"cpu": 2**13, "cuda": 2**20}


class TreeAttention:
    """Branches of like length run as one batch, so no mask spans the pack and few calls are made."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        query_blocks, key_blocks = [], []
        self._query_positions: list[Tensor] = []
        self._key_shapes: list[tuple[int, int]] = []
        self._most_shared: list[int] = []
        output_places = np.zeros(len(tree.ids), dtype=np.int64)
        filled = 0
        for branches in _of_like_shape(tree.branches, PADDING_SLACK[device.type]):
            owned = [branch.path[branch.shared :] for branch in branches]
            queries, keys = _pad(owned), _pad([branch.path for branch in branches])
            for own in owned:
                output_places[own] = filled + np.arange(len(own))
                filled += queries.shape[1]
            query_blocks.append(queries.ravel())
            key_blocks.append(keys.ravel())
            self._query_positions.append(torch.as_tensor(tree.positions[queries], device=device))
            self._key_shapes.append((keys.shape[0], keys.shape[1]))
            self._most_shared.append(max(branch.shared for branch in branches))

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
        if key.is_cpu and key.dtype != torch.float32 and layer.softcap is None:
            # Softmax ignores what all scores share. In Pythia that is so large that bf16 loses the rest.
            key = key - key.detach().mean(dim=0)
        query_shapes = [(positions.shape[0], positions.shape[1]) for positions in self._query_positions]
        batches = zip(
            _blocks(query, self._query_places, query_shapes),
            _blocks(key, self._key_places, self._key_shapes),
            _blocks(value, self._key_places, self._key_shapes),
            self._masks[layer.window],
            repeat(layer),
            self._most_shared,
            strict=False,
        )
        outputs = [attend(*batch).transpose(1, 2).flatten(0, 1) for batch in batches]
        return torch.cat(outputs).index_select(0, self._output_places)


def _of_like_shape(branches: list[Branch], slack: int) -> list[list[Branch]]:
    """Groups whose scores, padded to [branches, most queries, most keys], waste at most `slack` cells."""
    groups: list[list[Branch]] = []
    queries = keys = used = 0
    for branch in sorted(branches, key=lambda branch: (branch.shared - len(branch.path), -branch.shared)):
        own, length = len(branch.path) - branch.shared, len(branch.path)
        keys, used = max(keys, length), used + own * length
        if not groups or (len(groups[-1]) + 1) * queries * keys - used > slack:
            groups.append([])
            queries, keys, used = own, length, own * length
        groups[-1].append(branch)
    return groups


def _pad(paths: list[np.ndarray]) -> np.ndarray:
    """[paths, longest] Each path with its last place repeated, which lies past what its queries can see."""
    longest = max(map(len, paths))
    return np.stack([path[np.minimum(np.arange(longest), len(path) - 1)] for path in paths])


def _blocks(states: Tensor, places: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """[tokens, heads, size] → a [branches, heads, length, size] block for each shape."""
    # One gather and one split: a slice for each block would each fill a whole gradient with zeros.
    blocks = states.index_select(0, places).split([count * length for count, length in shapes])
    return [block.unflatten(0, shape).transpose(1, 2) for block, shape in zip(blocks, shapes, strict=True)]
