"""Attention that the caller supplies, plugged into the models of `transformers`."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

IMPLEMENTATION = "rlhf"
QUERIES_AT_A_TIME = 256
# Past this many keys, the backward pass computes the scores again, so that memory stays linear in length.
MOST_KEYS_KEPT = 1024


@dataclass(frozen=True)
class Layer:
    """What one attention layer of the model asks for."""

    index: int
    scale: float
    window: int | None
    softcap: float | None


class Attention(Protocol):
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
    for place, part in enumerate(query.split(QUERIES_AT_A_TIME, dim=2)):
        start, end = place * QUERIES_AT_A_TIME, (place + 1) * QUERIES_AT_A_TIME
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
    shares = scores.softmax(dim=-1).to(value.dtype).view(batch, key.shape[1], -1, key.shape[2])
    return (shares @ value).view(batch, heads, queries, -1)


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
