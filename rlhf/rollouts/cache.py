"""What the decode loop asks of a KV cache, and the dense cache that a CPU uses."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from rlhf.core.token_budget import TokenBudget
from rlhf.models.attention import Layer, attend, causal_mask
from rlhf.models.backbone import Backbone
from rlhf.models.language_model import LanguageModel
from rlhf.models.memory import decode_batches
from rlhf.models.packing import Ids, PrefixTree, pack, pad, split_by_budget
from rlhf.rollouts.prepacked import prepacked_layers, prepacked_linear
from rlhf.rollouts.sampler import draw

# So the start-up check, which is shorter, makes no second copy of a model in fp32.
STEPS_WORTH_PREPACKING = 4

Drawn = tuple[Tensor, Tensor, Tensor]
"""Tokens and log-probabilities [rows, steps], and the states that they came from [rows, steps, width]."""


class Cache(Protocol):
    """It holds the running rows, which the decode loop names by their index in its batch."""

    rows: list[int]
    interval: int
    """The most steps in one call of `decode`, after which the host learns which rows have finished."""

    def room_for(self, contexts: Iterable[Ids]) -> int:
        """How many of these waiting rows can start now. At least one, if none is running."""

    def prefill(self, rows: list[int], contexts: list[Ids], uniforms: Tensor) -> Drawn:
        """Start these rows, and draw a token for each by `uniforms` [rows, 1]."""

    def preempt(self, steps: int) -> list[int]:
        """Release and return the rows that must wait, so that the others can take this many steps."""

    def decode(self, tokens: Ids, uniforms: Tensor) -> Drawn:
        """Go on from the last token of each of `rows`, for each column of `uniforms` [rows, steps]."""

    def release(self, rows: Collection[int]) -> None: ...

    def close(self) -> None:
        """Free the memory."""


def run_prefill(backbone: Backbone, tree: PrefixTree, store: Callable[[Tensor, Tensor, int], None]) -> Tensor:
    """[sequences, width] Their last states. `store` gets each layer's keys and values, and its index."""
    tree_attention = backbone.attention_over(tree)

    def store_and_attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        store(key, value, layer.index)
        return tree_attention(query, key, value, layer)

    rows = tree.ids, tree.positions, [path[-1] for path in tree.paths]
    ids, positions, lasts = (torch.as_tensor(row, device=backbone.device) for row in rows)
    return backbone.run(ids, positions, store_and_attend)[lasts]


class DenseCache:
    """Rows start together, with room for their limit. Prompts end at one column, so a step writes one."""

    interval = 1

    def __init__(self, model: LanguageModel, budget: TokenBudget, new_tokens: int) -> None:
        self.rows: list[int] = []
        self._model, self._backbone, self._head = model, model.backbone, model.head.centred()
        self._budget, self._new_tokens, self._prepacked = budget, new_tokens, ExitStack()
        # For each layer, keys and values, each [rows, kv heads, columns, size].
        self._layers: dict[int, list[Tensor]] = {}

    def room_for(self, contexts: Iterable[Ids]) -> int:
        if self.rows:
            return 0
        return len(decode_batches(self._model.model, list(contexts), self._new_tokens, self._budget.share)[0])

    def prefill(self, rows: list[int], contexts: list[Ids], uniforms: Tensor) -> Drawn:
        self.close()
        device, weight, bias = self._backbone.device, self._head.weight, self._head.bias
        assert weight is not None
        self.rows, self._filled = rows, max(map(len, contexts))
        padding = self._filled - torch.tensor(list(map(len, contexts)), device=device)
        # [rows, columns] The position that each column holds in its row. Padding is negative.
        self._positions = torch.arange(self._filled + self._new_tokens, device=device) - padding[:, None]
        states = weight.new_empty(len(rows), weight.shape[1])
        for part in split_by_budget([[ids] for ids in contexts], self._budget.tokens):
            tree = pack([contexts[index] for index in part])
            indices = pad([path.tolist() for path in tree.paths], 0, device, left=True)["input_ids"]
            states[part] = run_prefill(self._backbone, tree, partial(self._store_prompts, part, indices))

        self._project: Callable[[Tensor], Tensor] = self._head.products
        if self._new_tokens >= STEPS_WORTH_PREPACKING and device.type == "cpu":
            self._project = prepacked_linear(weight, bias, len(rows))
            self._prepacked.enter_context(prepacked_layers(self._backbone, len(rows)))
        return self._draw(states, uniforms)

    def preempt(self, steps: int) -> list[int]:
        return []

    @torch.inference_mode()
    def decode(self, tokens: Ids, uniforms: Tensor) -> Drawn:
        column, masks = self._filled, {}
        self._filled = width = column + 1
        positions = self._positions[:, column:width]

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            keys, values = (store[: len(tokens), :, :width] for store in self._layers[layer.index])
            keys[:, :, column], values[:, :, column] = key, value
            if layer.window not in masks:
                masks[layer.window] = causal_mask(
                    positions, self._positions[:, :width], layer.window, key.dtype
                )
            return attend(query[:, :, None], keys, values, masks[layer.window], layer, before=width)[:, :, 0]

        states = self._backbone.run(positions.new_tensor(tokens), positions[:, 0], store_and_attend)
        return self._draw(states, uniforms)

    def release(self, rows: Collection[int]) -> None:
        """Rows from the end fill the gaps, so only as many rows are copied as were released."""
        left = len(self.rows) - len(rows)
        gaps = [index for index, row in enumerate(self.rows[:left]) if row in rows]
        movers = [index for index, row in enumerate(self.rows) if index >= left and row not in rows]
        for stores in self._layers.values() if gaps else ():
            for store in stores:
                store[gaps, :, : self._filled] = store[movers, :, : self._filled]
        moved = dict(zip(gaps, movers, strict=True))
        order = [moved.get(index, index) for index in range(left)]
        self.rows, self._positions = [self.rows[index] for index in order], self._positions[order]

    def close(self) -> None:
        self._prepacked.close()
        self._layers.clear()
        vars(self).pop("_project", None)

    def _store_prompts(
        self, rows: Sequence[int], indices: Tensor, key: Tensor, value: Tensor, layer: int
    ) -> None:
        """`indices` [rows, longest] picks each row's tokens from key and value [tokens, kv heads, size]."""
        if layer not in self._layers:
            count, columns = self._positions.shape
            self._layers[layer] = [
                like.new_zeros(count, like.shape[1], columns, like.shape[2]) for like in (key, value)
            ]
        for store, states in zip(self._layers[layer], (key, value), strict=True):
            store[rows, :, self._filled - indices.shape[1] : self._filled] = states[indices].transpose(1, 2)

    def _draw(self, states: Tensor, uniforms: Tensor) -> Drawn:
        tokens, log_prob = draw(self._head.finish(self._project(states)), uniforms[:, 0].to(states.device))
        return tokens[:, None], log_prob[:, None], states[:, None]
