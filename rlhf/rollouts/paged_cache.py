"""A GPU's KV cache. It grows with the tokens generated, and stores a shared prefix once."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from rlhf.core.token_budget import TokenBudget
from rlhf.kernels.logits import draw
from rlhf.kernels.paged_attention import paged_attention
from rlhf.models.attention import Layer
from rlhf.models.fused_layers import join_weights
from rlhf.models.language_model import LanguageModel
from rlhf.models.memory import cache_bytes, cache_memory
from rlhf.models.packing import Ids, common_length, pack, split_by_budget
from rlhf.rollouts.cache import Drawn, run_prefill
from rlhf.rollouts.graphs import Graphs

# A step is padded to one of these, so that few graphs are recorded.
BATCH_SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512)
# A row starts only if all running rows can then grow by this many tokens, so that few are preempted.
HEADROOM = 256
# Waiting rows start once this share of the batch is free, since a small prefill is as slow as several steps.
REFILL_AT = 1 / 8


class Pool:
    """Slots that each hold one token's keys and values in all layers. Slot 0 takes what padding writes."""

    def __init__(self, addresses: Tensor, capacity: int) -> None:
        """`addresses` [layers, 2] is kept pointing at each layer's keys and values."""
        self._addresses, self._capacity = addresses, capacity
        self._layers: dict[int, list[Tensor]] = {}
        self._holders = np.ones(1, dtype=np.int32)
        self._free, self._free_count = np.zeros(0, dtype=np.int64), 0

    @property
    def room(self) -> int:
        return self._capacity - (len(self._holders) - 1 - self._free_count)

    def take(self, count: int) -> np.ndarray:
        """[count] Free slots, for `hold`."""
        if count > self._free_count:
            self._grow(count - self._free_count)
        self._free_count -= count
        return self._free[self._free_count :][:count][::-1].copy()

    def hold(self, slots: np.ndarray) -> None:
        self._holders[slots] += 1

    def release(self, slots: np.ndarray) -> None:
        self._holders[slots] -= 1
        freed = slots[self._holders[slots] == 0]
        self._free[self._free_count :][: len(freed)] = freed[::-1]
        self._free_count += len(freed)

    def store(self, slots: Tensor, key: Tensor, value: Tensor, layer: int) -> None:
        """Key and value are [slots, kv heads, size]."""
        if layer not in self._layers:
            self._layers[layer] = [
                like.new_empty(len(self._holders), *like.shape[1:]) for like in (key, value)
            ]
        for stored, states in zip(self._layers[layer], (key, value), strict=True):
            stored.index_copy_(0, slots, states)

    def publish_addresses(self) -> None:
        addresses = torch.zeros(self._addresses.shape, dtype=torch.long)
        addresses[list(self._layers)] = torch.tensor(
            [[stored.data_ptr() for stored in pair] for pair in self._layers.values()]
        )
        self._addresses.copy_(addresses)

    def _grow(self, missing: int) -> None:
        """It doubles, a layer at a time, so it never needs much more memory than its new size."""
        old = len(self._holders)
        size = max(old + missing, min(2 * (old + missing), self._capacity + 1))
        for pair in self._layers.values():
            for index, stored in enumerate(pair):
                pair[index] = stored.new_empty(size, *stored.shape[1:])
                pair[index][:old] = stored
        self._holders = np.pad(self._holders, (0, size - old))
        free = np.concatenate([np.arange(size - 1, old - 1, -1), self._free[: self._free_count]])
        self._free, self._free_count = np.pad(free, (0, size - len(free))), len(free)
        if self._layers:
            self.publish_addresses()


class PagedCache:
    """Rows join and leave while others run. One object serves many batches, and keeps their graphs."""

    interval = 16

    def __init__(self, device: torch.device, graphs: Graphs | None) -> None:
        self.rows: list[int] = []
        self.graphs, self._device = graphs, device
        # What a step reads: each row's token, position, row of the table, and whether it is running.
        self._inputs = torch.zeros(4, BATCH_SIZES[-1], dtype=torch.long, device=device)
        self._uniforms = torch.zeros(BATCH_SIZES[-1], device=device)
        self._addresses = self._inputs.new_zeros(0, 2)
        # [rows + 1, columns] The slot of each token of each row. Row 0 is for padding.
        self._table = torch.zeros(BATCH_SIZES[-1] + 1, 0, dtype=torch.int32, device=device)

    def open(self, model: LanguageModel, budget: TokenBudget, longest_prompt: int, new_tokens: int) -> None:
        self._model, self._head, self._budget = model, model.head, budget
        self._headroom, longest = min(HEADROOM, new_tokens), longest_prompt + new_tokens
        config, dtype = model.model.config.get_text_config(), model.backbone.dtype
        if dtype != torch.float32:  # There a weight is its own master, and moving it would make a copy.
            join_weights(model.backbone)
        if longest > self._table.shape[1]:
            self._table = self._table.new_zeros(len(self._table), max(2 ** (longest - 1).bit_length(), 1024))
        if config.num_hidden_layers != len(self._addresses):
            self._addresses = self._addresses.new_zeros(config.num_hidden_layers, 2)
        if self.graphs:
            read = chain(model.parameters(), model.buffers(), [self._table, self._addresses])
            self.graphs.reading((id(model), self._table.shape, *(tensor.data_ptr() for tensor in read)))
        capacity = int(budget.share * cache_memory(self._device)) // cache_bytes(config, dtype)
        self._pool = Pool(self._addresses, capacity)
        # The host's copy of the table, the tokens in each of its rows, and its row for each running row.
        self._slots = np.zeros((len(self._table), longest), dtype=np.int32)
        self._lengths = np.zeros(len(self._table), dtype=np.int64)
        self.rows, self._table_rows = [], list[int]()

    def room_for(self, contexts: Iterable[Ids]) -> int:
        free_rows = BATCH_SIZES[-1] - len(self.rows)
        if free_rows < REFILL_AT * BATCH_SIZES[-1]:
            return 0
        room, count, before = self._pool.room - self._headroom * len(self.rows), 0, Ids()
        for ids in islice(contexts, free_rows):
            room -= len(ids) - common_length(before, ids) + self._headroom
            if room < 0:
                too_few = count < REFILL_AT * len(self.rows)
                return 0 if too_few else max(count, 0 if self.rows else 1)
            count, before = count + 1, ids
        return count

    def prefill(self, rows: list[int], contexts: list[Ids], uniforms: Tensor) -> Drawn:
        backbone, weight = self._model.backbone, self._head.weight
        assert weight is not None
        table_rows = np.setdiff1d(np.arange(1, len(self._table)), self._table_rows)[: len(rows)].tolist()
        states = weight.new_empty(len(rows), weight.shape[1])
        for part in split_by_budget([[ids] for ids in contexts], self._budget.tokens):
            tree = pack([contexts[index] for index in part])
            slots = self._pool.take(len(tree.ids))
            for index, path in zip(part, tree.paths, strict=True):
                self._slots[table_rows[index], : len(path)] = slots[path]
                self._lengths[table_rows[index]] = len(path)
                self._pool.hold(slots[path])
            states[part] = run_prefill(backbone, tree, partial(self._pool.store, self._on_device(slots)))
        self._pool.publish_addresses()
        longest = max(map(len, contexts))
        self._table[table_rows, :longest] = self._on_device(self._slots[table_rows, :longest])
        self.rows, self._table_rows = self.rows + rows, self._table_rows + table_rows
        tokens, log_prob = draw(self._head.logits(states), uniforms[:, 0].to(self._device))
        return tokens[:, None], log_prob[:, None], states[:, None]

    def preempt(self, steps: int) -> list[int]:
        """The rows that started last lose least. One row may always run."""
        preempted: list[int] = []
        while len(self.rows) > 1 and self._pool.room < steps * len(self.rows):
            preempted.insert(0, self.rows[-1])
            self.release(preempted[:1])
        return preempted

    def decode(self, tokens: Ids, uniforms: Tensor) -> Drawn:
        (rows, steps), table_rows = uniforms.shape, np.array(self._table_rows)
        size, positions = BATCH_SIZES[bisect_left(BATCH_SIZES, rows)], self._lengths[table_rows]
        self._extend(table_rows, steps)
        inputs = np.zeros((4, size), dtype=np.int64)
        inputs[:, :rows] = tokens, positions, table_rows, np.ones(rows)
        self._inputs[:, :size] = self._on_device(inputs)

        step, (last, at, _, is_running), drawn = partial(self._step, size), self._inputs[:, :size], []
        for column in uniforms.T.contiguous().to(self._device):
            self._uniforms[:rows] = column
            results = self.graphs.run(step, size) if self.graphs else step()
            drawn.append([result[:rows].clone() for result in results])
            last.copy_(results[0])
            at += is_running
        found, log_prob, states = (torch.stack(by_step, dim=1) for by_step in zip(*drawn, strict=True))
        return found, log_prob, states

    def release(self, rows: Collection[int]) -> None:
        running = dict(zip(self.rows, self._table_rows, strict=True))
        for table_row in map(running.pop, rows):
            self._pool.release(self._slots[table_row, : self._lengths[table_row]])
        self.rows, self._table_rows = list(running), list(running.values())

    def close(self) -> None:
        del self._pool, self._model, self._head

    def _extend(self, table_rows: np.ndarray, steps: int) -> None:
        """Give each of these rows [rows] slots for its next tokens."""
        slots = self._pool.take(len(table_rows) * steps)
        self._pool.hold(slots)
        rows, columns = table_rows.repeat(steps), (self._lengths[table_rows, None] + np.arange(steps)).ravel()
        self._slots[rows, columns] = slots
        self._lengths[table_rows] += steps
        cells, values = self._on_device(np.stack([rows * self._table.shape[1] + columns, slots]))
        self._table.view(-1).index_copy_(0, cells, values.int())

    def _step(self, size: int) -> Drawn:
        """Tokens and log-probabilities [size], and states [size, width]."""
        tokens, positions, table_rows, _ = self._inputs[:, :size]

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            pages = self._addresses[layer.index], self._table, table_rows, positions
            return paged_attention(query, key, value, *pages, layer.scale, layer.window, layer.softcap)

        states = self._model.backbone.run(tokens, positions, attend)
        return *draw(self._head.logits(states), self._uniforms[:size]), states

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
