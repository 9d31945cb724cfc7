"""Attention over a prefix tree or a decode cache, plugged into the models of `transformers`."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlhf.models.packing import Branch, PrefixTree

IMPLEMENTATION = "rlhf"
QUERIES_AT_A_TIME = 256
# Past this many keys, the backward pass computes the scores again, so that memory stays linear in length.
MOST_KEYS_KEPT = 1024

# Padding of this many scores for each head costs about as much as one more attention call.
PADDING_SLACK = {"cpu": 2**13, "cuda": 2**20}


@dataclass(frozen=True)
class Layer:
    """What one attention layer of the model asks for."""

    index: int
    scale: float
    window: int | None
    softcap: float | None


class Attention(Protocol):
    """What each layer calls in place of its own attention."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Query [tokens, heads, size], key and value [tokens, kv heads, size] → [tokens, heads, size]."""


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    rlhf_attention: Attention,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size] from the model, and gives it [1, tokens, heads, size]."""
    index: Any = module.layer_idx
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(index, scale, options.get("sliding_window"), options.get("softcap"))
    if query.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return rlhf_attention(query, key, value, layer)[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer, before: int = 0) -> Tensor:
    """Query [batch, heads, queries, size] over key and value [batch, kv heads, keys, size].

    `mask` is [batch, 1, queries, keys] and is added to the scores. In no row do more than `before` keys come
    before the first query's own. The result is shaped like the query.
    """
    queries = query.shape[2]
    if layer.softcap is None and (queries == 1 or not query.is_cpu):
        return _by_kernel(query, key, value, mask, layer)
    if queries <= QUERIES_AT_A_TIME and key.shape[2] <= MOST_KEYS_KEPT:
        return _by_products(query, key, value, mask, layer)
    recomputes = key.shape[2] > MOST_KEYS_KEPT and torch.is_grad_enabled()
    products = partial(checkpoint, _by_products, use_reentrant=False) if recomputes else _by_products
    outputs = []
    for index, part in enumerate(query.split(QUERIES_AT_A_TIME, dim=2)):
        start, end = index * QUERIES_AT_A_TIME, (index + 1) * QUERIES_AT_A_TIME
        seen = slice(before + end)
        outputs.append(products(part, key[:, :, seen], value[:, :, seen], mask[:, :, start:end, seen], layer))
    return torch.cat(outputs, dim=2)


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """On a CPU in bf16, this is about three times as fast as torch's fused kernel."""
    batch, heads, queries, size = query.shape
    # Heads that share their keys become the queries of one head, so the keys are read once.
    scores = (query.reshape(batch, key.shape[1], -1, size) @ key.mT).view(batch, heads, queries, -1)
    if layer.softcap is None:
        scores = torch.add(mask, scores, alpha=layer.scale)
    else:
        scores = layer.softcap * torch.tanh(scores.float() * (layer.scale / layer.softcap)) + mask
    probabilities = scores.softmax(dim=-1).to(value.dtype).view(batch, key.shape[1], -1, key.shape[2])
    return (probabilities @ value).view(batch, heads, queries, -1)


def _by_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    batch, heads, queries, size = query.shape
    if queries == 1:
        query = query.reshape(batch, key.shape[1], -1, size)
    else:
        key, value = (states.repeat_interleave(heads // key.shape[1], dim=1) for states in (key, value))
    # cuDNN's kernel would plan anew for each shape.
    with nullcontext() if query.is_cpu else sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    return output.reshape(batch, heads, queries, -1)


def causal_mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Positions of queries [batch, queries] and keys [batch or 1, keys] → [batch, 1, queries, keys].

    A key at a negative position is padding.
    """
    distance = queries[:, :, None] - keys[:, None, :]
    hidden = (distance < 0) | (keys[:, None, :] < 0)
    if window is not None:
        hidden |= distance >= window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None]


class TreeAttention:
    """Branches of like length run as one batch, so no mask spans the pack and few calls are made."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        query_blocks, key_blocks = [], []
        self._query_positions: list[Tensor] = []
        self._key_shapes: list[tuple[int, int]] = []
        self._most_shared: list[int] = []
        output_indices = np.zeros(len(tree.ids), dtype=np.int64)
        filled = 0
        for branches in _of_like_shape(tree.branches, PADDING_SLACK[device.type]):
            owned = [branch.path[branch.shared :] for branch in branches]
            queries, keys = _pad(owned), _pad([branch.path for branch in branches])
            for own in owned:
                output_indices[own] = filled + np.arange(len(own))
                filled += queries.shape[1]
            query_blocks.append(queries.ravel())
            key_blocks.append(keys.ravel())
            self._query_positions.append(torch.as_tensor(tree.positions[queries], device=device))
            self._key_shapes.append((keys.shape[0], keys.shape[1]))
            self._most_shared.append(max(branch.shared for branch in branches))

        self._query_indices = torch.as_tensor(np.concatenate(query_blocks), device=device)
        self._key_indices = torch.as_tensor(np.concatenate(key_blocks), device=device)
        self._output_indices = torch.as_tensor(output_indices, device=device)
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
            _blocks(query, self._query_indices, query_shapes),
            _blocks(key, self._key_indices, self._key_shapes),
            _blocks(value, self._key_indices, self._key_shapes),
            self._masks[layer.window],
            repeat(layer),
            self._most_shared,
            strict=False,
        )
        outputs = [attend(*batch).transpose(1, 2).flatten(0, 1) for batch in batches]
        return torch.cat(outputs).index_select(0, self._output_indices)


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
    """[paths, longest] Each path with its last index repeated, which lies past what its queries can see."""
    longest = max(map(len, paths))
    return np.stack([path[np.minimum(np.arange(longest), len(path) - 1)] for path in paths])


def _blocks(states: Tensor, indices: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """[tokens, heads, size] → a [branches, heads, length, size] block for each shape."""
    # One gather and one split: a slice for each block would each fill a whole gradient with zeros.
    blocks = states.index_select(0, indices).split([count * length for count, length in shapes])
    return [block.unflatten(0, shape).transpose(1, 2) for block, shape in zip(blocks, shapes, strict=True)]
