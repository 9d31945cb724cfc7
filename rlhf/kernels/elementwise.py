"""The rotary embedding and the SwiGLU gate, each in one kernel forward and one backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

GATE_BLOCK = 1024


@triton.jit
def _rotate_heads(source, target, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr):
    heads, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, cos.shape[1])[None, :]
    cells, inside = heads * 2 * HALF + columns, (heads < HEADS) & (columns < HALF)
    first = tl.load(source + cells, inside).to(tl.float32)
    second = tl.load(source + cells + HALF, inside).to(tl.float32)
    tl.store(target + cells, first * cos - second * sin, inside)
    tl.store(target + cells + HALF, second * cos + first * sin, inside)


@triton.jit
def _rotate(
    query, key, new_query, new_key, cosines, sines, query_stride, key_stride, sign,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, KV_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    start = token * 2 * HALF
    cos = tl.load(cosines + start + columns, columns < HALF).to(tl.float32)
    sin = tl.load(sines + start + columns, columns < HALF).to(tl.float32) * sign
    _rotate_heads(query + token * query_stride, new_query + start * HEADS, cos, sin, HEADS, HALF, ROWS)
    _rotate_heads(key + token * key_stride, new_key + start * KV_HEADS, cos, sin, KV_HEADS, HALF, KV_ROWS)


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: float) -> tuple[Tensor, Tensor]:
    query, key = with_dense_rows(query), with_dense_rows(key)
    results = query.new_empty(query.shape), key.new_empty(key.shape)
    sizes = query.shape[1], key.shape[1], query.shape[2] // 2
    _rotate[(len(query),)](
        query, key, *results, cos, sin, query.stride(0), key.stride(0), sign,
        *sizes, *map(triton.next_power_of_2, sizes),
    )  # fmt: skip
    return results


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotated(query, key, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (d_query, d_key), (cos, sin) = upstream, ctx.saved_tensors
        return *_rotated(d_query, d_key, cos, sin, -1.0), None, None


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Query [tokens, heads, size] and key [tokens, kv heads, size], turned by cos and sin [tokens, size]."""
    return _Rotary.apply(query, key, cos.contiguous(), sin.contiguous())


@triton.jit
def _gate(
    gates, ups, upstream, result, d_ups, gate_stride, up_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, token * WIDTH + columns
    gate = tl.load(gates + token * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(ups + token * up_stride + columns, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if BACKWARD:
        gradient = tl.load(upstream + cells, inside).to(tl.float32)
        tl.store(result + cells, gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(d_ups + cells, gradient * gate * sigmoid, inside)
    else:
        tl.store(result + cells, gate * sigmoid * up, inside)


def _launch_gate(
    gate: Tensor, up: Tensor, upstream: Tensor | None, result: Tensor, d_up: Tensor | None
) -> None:
    tokens, width = gate.shape
    _gate[tokens, triton.cdiv(width, GATE_BLOCK)](
        gate, up, upstream, result, d_up, gate.stride(0), up.stride(0), width, GATE_BLOCK, d_up is not None
    )


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        _launch_gate(gate, up, None, result := gate.new_empty(gate.shape), None)
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch_gate(gate, up, upstream[0].contiguous(), d_gate, d_up)
        return d_gate, d_up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate)·up, all [tokens, width]."""
    return _SwiGLU.apply(with_dense_rows(gate), with_dense_rows(up))


def with_dense_rows(tensor: Tensor) -> Tensor:
    """[tokens, …] The kernels take any stride between tokens, as the parts of a joined product have."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()
