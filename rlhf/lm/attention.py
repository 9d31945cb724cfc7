"""Attention that the caller supplies, plugged into the models of `transformers`."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "rlhf"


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
    # On a CPU, attention is many small products, where bf16 saves little and loses accuracy.
    dtype = torch.float32 if query.is_cpu else value.dtype
    by_token = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    query, key, given_value = by_token
    return rlhf_attention(query, key, given_value, layer).to(value.dtype)[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """Query [batch, heads, queries, size] over key and value [batch, kv heads, keys, size].

    `mask` is [batch, 1, queries, keys] and is added to the scores. The result is shaped like the query.
    """
    batch, heads, queries, _ = query.shape
    if queries == 1:
        # Heads that share their keys become the queries of one head, so the cache is read once.
        query = query.reshape(batch, key.shape[1], -1, query.shape[-1])
    elif heads != key.shape[1]:
        key, value = (states.repeat_interleave(heads // key.shape[1], dim=1) for states in (key, value))

    if layer.softcap is None:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    else:
        scores = layer.softcap * torch.tanh(query @ key.mT * (layer.scale / layer.softcap))
        output = (scores + mask).softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value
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
