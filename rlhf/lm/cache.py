"""The decode loop's keys and values."""

import torch
from torch import Tensor

from rlhf.lm.attention import Layer, attend, causal_mask
from rlhf.lm.packing import Ids, pack
from rlhf.lm.padding import pad
from rlhf.lm.tree_attention import TreeAttention
from rlhf.lm.trunk import Trunk


class DecodeCache:
    """Allocated once. Prompts end at the same column, so each step writes one column for all rows."""

    def __init__(self, trunk: Trunk, prompts: list[Ids], new_tokens: int) -> None:
        self._trunk = trunk
        self._prompts = prompts
        self._filled = max(map(len, prompts))
        columns = torch.arange(self._filled + new_tokens, device=trunk.device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=trunk.device)
        # [rows, columns] The position that each column holds in its row. Padding is negative.
        self._positions = columns - (self._filled - lengths[:, None])
        # For each layer, keys and values, each [rows, kv heads, columns, size].
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}

    def prefill(self, rows: list[int]) -> Tensor:
        """Run the prompts of `rows`, each distinct prefix once. Returns their last states [rows, width]."""
        device = self._trunk.device
        tree = pack([self._prompts[row] for row in rows])
        tree_attention = TreeAttention(tree, device)
        places = pad([path.tolist() for path in tree.paths], 0, device, left=True)["input_ids"]
        columns = slice(self._filled - places.shape[1], self._filled)
        targets = torch.tensor(rows, device=device)

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            if layer.index not in self._layers:
                self._layers[layer.index] = (self._allocate(key), self._allocate(value))
            for store, states in zip(self._layers[layer.index], (key, value), strict=True):
                store[targets, :, columns] = states[places].transpose(1, 2)
            return tree_attention(query, key, value, layer)

        ids, positions = (torch.as_tensor(row, device=device) for row in (tree.ids, tree.positions))
        return self._trunk.run(ids, positions, attend_and_store)[places[:, -1]]

    def _allocate(self, like: Tensor) -> Tensor:
        rows, columns = self._positions.shape
        return like.new_zeros(rows, like.shape[1], columns, like.shape[2])

    def step(self, tokens: Tensor) -> Tensor:
        """Add `tokens` [live rows]. Returns the states after them [live rows, width]."""
        self._filled += 1
        self._masks.clear()
        return self._trunk.run(tokens, self._positions[:, self._filled - 1], self._attend)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        rows, filled = len(query), self._filled
        keys, values = (store[:rows, :, :filled] for store in self._layers[layer.index])
        keys[:, :, -1], values[:, :, -1] = key, value
        if layer.window not in self._masks:
            positions = self._positions[:, :filled]
            self._masks[layer.window] = causal_mask(positions[:, -1:], positions, layer.window, key.dtype)
        return attend(query[:, :, None], keys, values, self._masks[layer.window], layer)[:, :, 0]

    def retire(self, finished: Tensor) -> Tensor:
        """Drop the rows marked in `finished` [live rows]. Returns the old index of each row that is left.

        Rows from the end fill the gaps, so only as many rows are copied as were dropped.
        """
        left = int((~finished).sum())
        gaps = finished[:left].nonzero()[:, 0]
        movers = left + (~finished[left:]).nonzero()[:, 0]
        for stores in self._layers.values():
            for store in stores:
                store[gaps, :, : self._filled] = store[movers, :, : self._filled]
        order = torch.arange(left, device=finished.device).index_put((gaps,), movers)
        self._positions = self._positions[order]
        return order
