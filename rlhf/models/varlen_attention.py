"""Attention over a prefix tree through a GPU's variable-length kernel, which needs no padding and no mask."""

import inspect
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rlhf.models.attention import Attention, Layer, TreeAttention
from rlhf.models.checks import passes_check
from rlhf.models.packing import PrefixTree, pack

_WORKS: dict[tuple[Any, ...], bool] = {}
# Later releases of torch refuse grouped heads without this.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class VarlenAttention:
    """A branch's own tokens, which the pack lists in turn, are its queries. Its keys are its whole path."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        keys = [len(branch.path) for branch in tree.branches]
        queries = [len(branch.path) - branch.shared for branch in tree.branches]
        starts = [
            torch.tensor(np.cumsum([0, *sizes]), dtype=torch.int32, device=device)
            for sizes in (queries, keys)
        ]
        self._layout: list[Any] = [*starts, max(queries), max(keys)]
        self._key_indices = torch.as_tensor(
            np.concatenate([branch.path for branch in tree.branches]), device=device
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Query [tokens, heads, size], key and value [tokens, kv heads, size] → [tokens, heads, size]."""
        kind = (query.shape[1:], value.shape[1:], query.dtype, layer.window)
        suits = layer.softcap is None and query.shape[2] == value.shape[2]
        if suits and kind not in _WORKS:
            _WORKS[kind] = _kernel_agrees(query, value, layer)
        attention: Attention = self.by_kernel if suits and _WORKS[kind] else self._padded
        return attention(query, key, value, layer)

    def by_kernel(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        key, value = (states.index_select(0, self._key_indices) for states in (key, value))
        options: dict[str, Any] = {"window_size": (layer.window - 1 if layer.window else -1, 0), **_GROUPED}
        output: Any = varlen_attn(query.contiguous(), key, value, *self._layout, scale=layer.scale, **options)
        return output

    @cached_property
    def _padded(self) -> TreeAttention:
        return TreeAttention(self._tree, self._device)


def _kernel_agrees(query: Tensor, value: Tensor, layer: Layer) -> bool:
    """In outputs and gradients, on a tree with a fork and a short window."""
    tree, device = pack([[*range(12)], [*range(5), 20, 21, 22], [30, 31]]), query.device
    layer, random = replace(layer, window=layer.window and 4), torch.Generator().manual_seed(0)
    sizes = [(len(tree.ids), *like.shape[1:]) for like in (query, value, value)]
    inputs = [torch.randn(size, generator=random).to(query) for size in sizes]

    # The hooks keep this out of what activation checkpointing records.
    @torch.enable_grad()
    def measured(attention: Attention) -> Tensor:
        query, key, value = own = [tensor.clone().requires_grad_() for tensor in inputs]
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            output = attention(query, key, value, layer)
            gradients = torch.autograd.grad(output, own, inputs[0])
        return torch.cat([tensor.flatten() for tensor in (output, *gradients)])

    expected = measured(TreeAttention(tree, device))
    return passes_check(
        "Variable-length attention", lambda: measured(VarlenAttention(tree, device).by_kernel), expected
    )
