"""Attention of one new token for each row, over keys and values that lie anywhere in a pool.

A long row is split between programs, whose results are merged by their log-sum-exp (Flash-Decoding). The pool
is found through a tensor of addresses, so that a recorded graph outlives the pool's growth and release.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.elementwise import with_dense_rows

# Rows are split until there are about this many programs, but no part is shorter than `FEWEST_KEYS`.
PROGRAMS, MOST_SPLITS, FEWEST_KEYS = 1024, 32, 128
TILE_BYTES, WARPS, STAGES = 2**14, 4, 3


@triton.jit
def _span(position, WINDOW: tl.constexpr, SPLITS: tl.constexpr, FEWEST: tl.constexpr):
    """The first key that a row sees, and how many keys each split takes."""
    first = position * 0
    if WINDOW > 0:
        first = tl.maximum(position + 1 - WINDOW, 0)
    return first, tl.maximum(tl.cdiv(position - first, SPLITS * FEWEST), 1) * FEWEST


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def _attend(
    queries, new_keys, new_values, addresses, table, table_rows, positions, parts, log_totals,
    query_stride, key_stride, value_stride, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    GROUP_ROWS: tl.constexpr, KEY_COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr, TILE: tl.constexpr,
    SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, SPLITS: tl.constexpr, FEWEST: tl.constexpr,
):  # fmt: skip
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row).to(tl.int32)
    first, count = _span(position, WINDOW, SPLITS, FEWEST)
    start = first + split * count
    if (split == 0) | (start < position):
        slots = table + tl.load(table_rows + row) * table_stride
        keys = tl.multiple_of(tl.load(addresses).to(new_keys.dtype), 16) + kv_head * KEY_SIZE
        values = tl.multiple_of(tl.load(addresses + 1).to(new_keys.dtype), 16) + kv_head * VALUE_SIZE
        members = tl.arange(0, GROUP_ROWS)
        heads, in_group = kv_head * GROUP + members, members < GROUP
        key_columns, value_columns = tl.arange(0, KEY_COLUMNS)[None, :], tl.arange(0, VALUE_COLUMNS)[None, :]
        in_key, in_value = key_columns < KEY_SIZE, value_columns < VALUE_SIZE
        cells = row * query_stride + heads[:, None] * KEY_SIZE + key_columns
        query = tl.load(queries + cells, in_group[:, None] & in_key, 0)

        # The first split stores the new token, and starts its running softmax from it.
        key = tl.load(new_keys + row * key_stride + kv_head * KEY_SIZE + key_columns, in_key, 0)
        value = tl.load(new_values + row * value_stride + kv_head * VALUE_SIZE + value_columns, in_value, 0)
        if split == 0:
            slot = tl.load(slots + position).to(tl.int64)
            tl.store(keys + slot * KV_HEADS * KEY_SIZE + key_columns, key, in_key)
            tl.store(values + slot * KV_HEADS * VALUE_SIZE + value_columns, value, in_value)
        own = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale, SOFTCAP)
        most = tl.where(split == 0, own, -float("inf"))
        total = tl.zeros_like(most) + (split == 0).to(tl.float32)
        output = total[:, None] * value.to(tl.float32)

        end = tl.minimum(start + count, position)
        for at in range(start, end, TILE):
            seen = at + tl.arange(0, TILE) < end
            tile = tl.load(slots + at + tl.arange(0, TILE), seen, 0).to(tl.int64)[:, None] * KV_HEADS
            tile_keys = tl.load(keys + tile * KEY_SIZE + key_columns, seen[:, None] & in_key, 0)
            tile_values = tl.load(values + tile * VALUE_SIZE + value_columns, seen[:, None] & in_value, 0)
            scores = _capped(tl.dot(query, tl.trans(tile_keys), input_precision="ieee") * scale, SOFTCAP)
            scores = tl.where(seen[None, :], scores, -float("inf"))
            new_most = tl.maximum(most, tl.max(scores, 1))
            masses, decay = tl.exp(scores - new_most[:, None]), tl.exp(most - new_most)
            output = tl.dot(
                masses.to(query.dtype), tile_values, output * decay[:, None], input_precision="ieee"
            )
            most, total = new_most, total * decay + tl.sum(masses, 1)

        part = (row * KV_HEADS * GROUP + heads) * SPLITS + split
        tl.store(log_totals + part, most + tl.log(total), in_group)
        tl.store(
            parts + part[:, None] * VALUE_SIZE + value_columns,
            output / total[:, None],
            in_group[:, None] & in_value,
        )


@triton.jit
def _merge(
    parts, log_totals, positions, result, VALUE_SIZE: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr, SPLITS: tl.constexpr, FEWEST: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    position = tl.load(positions + tl.program_id(0)).to(tl.int32)
    first, count = _span(position, WINDOW, SPLITS, FEWEST)
    splits, columns = tl.arange(0, SPLITS), tl.arange(0, VALUE_COLUMNS)
    part, used = head * SPLITS + splits, (splits == 0) | (first + splits * count < position)
    logs = tl.load(log_totals + part, used, -float("inf"))
    cells, inside = part[:, None] * VALUE_SIZE + columns[None, :], columns < VALUE_SIZE
    outputs, shares = (
        tl.load(parts + cells, used[:, None] & inside[None, :], 0),
        tl.exp(logs - tl.max(logs, 0)),
    )
    tl.store(
        result + head * VALUE_SIZE + columns, tl.sum(outputs * shares[:, None], 0) / tl.sum(shares, 0), inside
    )


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    table: Tensor,
    table_rows: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Stores key and value [rows, kv heads, size], and attends query [rows, heads, size] to its whole row.

    `addresses` [2] are those of the pool's keys and values, each [slots, kv heads, size]. Token t of row r is
    in slot `table[table_rows[r], t]`, and its new token is the one at `positions[r]`.
    """
    query, key, value = map(with_dense_rows, (query, key, value))
    (rows, heads, key_size), (_, kv_heads, value_size) = query.shape, value.shape
    sizes = heads // kv_heads, key_size, value_size
    padded = [max(triton.next_power_of_2(size), 16) for size in sizes]  # The least that a product takes.
    tile = min(max(TILE_BYTES // (max(padded[1:]) * query.element_size()), 16), FEWEST_KEYS)
    # Two choices only, since each is compiled apart.
    splits = MOST_SPLITS if rows * kv_heads * MOST_SPLITS <= PROGRAMS else MOST_SPLITS // 4
    span = window or 0, splits, FEWEST_KEYS
    parts = query.new_empty(rows, heads, splits, value_size, dtype=torch.float32)
    log_totals, result = parts.new_empty(rows, heads, splits), query.new_empty(rows, heads, value_size)
    _attend[rows, kv_heads, splits](
        query, key, value, addresses, table, table_rows, positions, parts, log_totals,
        query.stride(0), key.stride(0), value.stride(0), table.stride(0), scale,
        kv_heads, *sizes, *padded, tile, softcap or 0, *span, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    _merge[rows, heads](parts, log_totals, positions, result, value_size, padded[2], *span, num_warps=1)
    return result
