"""The decode loop's KV cache, and replaying its step as a CUDA graph."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rlhf.models.attention import Layer, attend, causal_mask
from rlhf.models.backbone import Backbone
from rlhf.models.checks import passes_check
from rlhf.models.packing import Ids, pack, pad

Step = Callable[[], Tensor]
"""It reads and writes only tensors that stay in place, and gives the same result when it is run twice."""


def record_graph(step: Step) -> Step:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class Replayer:
    """Each new shape runs plainly once, and its recording is used only if it gives that result too."""

    def __init__(self, record: Callable[[Step], Step] | None) -> None:
        self._record = record
        self._shape: Hashable = None
        self._replay: Step | None = None

    def __call__(self, step: Step, shape: Hashable) -> Tensor:
        if self._replay is not None and shape == self._shape:
            return self._replay()
        self.forget()
        expected, record = step(), self._record

        def first_replay() -> Tensor:
            assert record is not None
            self._replay, self._shape = record(step), shape
            return self._replay()

        if record is not None and not passes_check("Replaying the decode step", first_replay, expected):
            self._record = self._replay = None
        return expected

    def forget(self) -> None:
        """Free the recording, and the tensors that it holds."""
        self._replay = None


class DecodeCache:
    """Allocated once. Prompts end at the same column, so each step writes one column for all rows.

    A step's shapes change only when rows finish, or every `column_step` columns, so that it can be replayed.
    """

    def __init__(
        self, backbone: Backbone, prompts: list[Ids], new_tokens: int, column_step: int, replayer: Replayer
    ) -> None:
        self._backbone, self._prompts, self._column_step, self._replayer = (
            backbone,
            prompts,
            column_step,
            replayer,
        )
        self._filled = max(map(len, prompts))
        # A GPU's attention kernels want a multiple of 16.
        columns = torch.arange(_round_up(self._filled + new_tokens, 16), device=backbone.device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=backbone.device)
        # [rows, columns] The position that each column holds in its row. Padding is negative.
        self._positions = columns - (self._filled - lengths[:, None])
        # A step's inputs: [rows] and [1].
        self._tokens, self._column = torch.zeros_like(lengths), lengths.new_zeros(1)
        # For each layer, keys and values, each [rows, kv heads, columns, size].
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def prefill(self, rows: list[int]) -> Tensor:
        """Run the prompts of `rows`, each distinct prefix once. Returns their last states [rows, width]."""
        device = self._backbone.device
        tree = pack([self._prompts[row] for row in rows])
        tree_attention = self._backbone.attention_over(tree)
        indices = pad([path.tolist() for path in tree.paths], 0, device, left=True)["input_ids"]
        columns = slice(self._filled - indices.shape[1], self._filled)
        targets = torch.tensor(rows, device=device)

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            if layer.index not in self._layers:
                self._layers[layer.index] = (self._allocate(key), self._allocate(value))
            for store, states in zip(self._layers[layer.index], (key, value), strict=True):
                store[targets, :, columns] = states[indices].transpose(1, 2)
            return tree_attention(query, key, value, layer)

        ids, positions = (torch.as_tensor(row, device=device) for row in (tree.ids, tree.positions))
        return self._backbone.run(ids, positions, attend_and_store)[indices[:, -1]]

    def step(self, tokens: Tensor) -> Tensor:
        """Add `tokens` [live rows]. Returns the states after them [live rows, width], until the next step."""
        self._tokens.copy_(tokens)
        self._column.fill_(self._filled)
        self._filled += 1
        width = min(_round_up(self._filled, self._column_step), self._positions.shape[1])
        return self._replayer(lambda: self._run(width), shape=(len(tokens), width))

    def _run(self, width: int) -> Tensor:
        rows, masks = len(self._tokens), {}
        positions = self._positions.index_select(1, self._column)

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            keys, values = (store[:rows] for store in self._layers[layer.index])
            keys.index_copy_(2, self._column, key[:, :, None])
            values.index_copy_(2, self._column, value[:, :, None])
            if layer.window not in masks:
                masks[layer.window] = causal_mask(
                    positions, self._positions[:, :width], layer.window, key.dtype
                )
            seen = (keys[:, :, :width], values[:, :, :width], masks[layer.window])
            return attend(query[:, :, None], *seen, layer, before=width)[:, :, 0]

        return self._backbone.run(self._tokens, positions[:, 0], store_and_attend)

    def drop_finished(self, finished: Tensor) -> Tensor:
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
        self._positions, self._tokens = self._positions[order], self._tokens[order]
        return order

    def _allocate(self, like: Tensor) -> Tensor:
        rows, columns = self._positions.shape
        return like.new_zeros(rows, like.shape[1], columns, like.shape[2])


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
