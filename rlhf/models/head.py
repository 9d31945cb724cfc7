"""The language-model head: log-probabilities, entropy and exact KL, a chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from rlhf import kernels
from rlhf.core.policy import KLDirection
from rlhf.models.hardware import gpu_memory

# A CPU's fp32 product runs half as fast again when each block of the vocabulary stays in its cache.
CPU_BLOCK = 512
TYPICAL_OF_ROWS = 1024
# A GPU multiplies rows in tiles, and a kernel's grid has fewer than 2¹⁶ rows.
GPU_TILE, MOST_GPU_ROWS = 128, 2**15

# On a CPU: the logits in a chunk, and those (512 MiB) kept for the backward pass, which rebuilds the rest.
CHUNK_CELLS, KEPT_CELLS = 2**24, 2**27
# On a GPU, each is this share of its memory.
CHUNK_SHARE, KEPT_SHARE = 1 / 64, 1 / 16


def _cells(memory: int | None) -> tuple[int, int]:
    """In a chunk, and kept. `memory` is a GPU's bytes, or None for a CPU."""
    if memory is None:
        return CHUNK_CELLS, KEPT_CELLS
    return int(CHUNK_SHARE * memory / 4), int(KEPT_SHARE * memory / 4)


def working_bytes(logits: int, memory: int | None) -> int:
    """The most that a pass over this many logits takes, on a GPU with `memory` bytes or else on a CPU."""
    chunk, kept = _cells(memory)
    return 4 * (min(logits, kept) + (3 if memory is None else 2) * min(logits, chunk))


@dataclass(frozen=True)
class Head:
    """logits = cap(scale·(states·weightᵀ + bias)) / temperature"""

    weight: Tensor | None
    """[vocabulary, width] None on the plain path, where the states are the model's own logits."""
    bias: Tensor | None = None
    """[vocabulary]"""
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, model: PreTrainedModel, temperature: float) -> "Head":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(layer.weight, layer.bias, scale, softcap, temperature)

    def logits(self, states: Tensor) -> Tensor:
        """[states, width] → [states, vocabulary] in fp32, without gradients."""
        if self.weight is None:
            return self.finish(states.clone())
        return self.finish(self.products(states))

    def products(self, states: Tensor) -> Tensor:
        """[states, width] → states·weightᵀ + bias. A GPU gives them in fp32, whatever the factors are in."""
        assert self.weight is not None
        if states.is_cuda and states.dtype != torch.float32:
            products = torch.mm(states, self.weight.T, out_dtype=torch.float32)
        elif states.is_cpu and states.dtype == torch.float32:
            products = states.new_empty(len(states), len(self.weight))
            for block, weight in zip(products.split(CPU_BLOCK, 1), self.weight.split(CPU_BLOCK), strict=True):
                block.copy_(states @ weight.T)
        else:
            return F.linear(states, self.weight, self.bias)
        return products if self.bias is None else products.add_(self.bias)

    def finish(self, products: Tensor) -> Tensor:
        """[states, vocabulary] What follows the matrix product, in fp32. May write over `products`."""
        logits, factor = products.float(), self.scale / self.temperature
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return logits if factor == 1 else logits.mul_(factor)

    def centred(self) -> "Head":
        """The same distribution and gradients, with less rounding in bf16 on a CPU.

        GPT-2's and Pythia's logits share an offset of tens to hundreds, where bf16 steps by 0.25 or more.
        Softmax ignores the offset, so a typical row is taken out of the weights before the product.
        """
        if self.weight is None or self.weight.is_cuda:
            return self
        if self.weight.dtype == torch.float32 or self.softcap is not None:
            return self
        spaced = self.weight.detach()[:: max(len(self.weight) // TYPICAL_OF_ROWS, 1)]
        return replace(self, weight=self.weight - spaced.mean(dim=0))

    def snapshot(self) -> "Head":
        """A copy that later updates leave alone."""
        weight, bias = (None if part is None else part.detach().clone() for part in (self.weight, self.bias))
        return replace(self, weight=weight, bias=bias)


@dataclass(frozen=True)
class OldPolicy:
    """What rebuilds another policy's logits, for an exact KL."""

    head: Head
    states: Tensor
    """[actions, width]"""
    direction: KLDirection


class TokenStatistics(NamedTuple):
    """Each is [actions], in fp32. One that was not asked for is 0."""

    log_prob: Tensor
    entropy: Tensor
    kl: Tensor


def token_statistics(
    head: Head,
    states: Tensor,
    actions: Tensor,
    entropy: bool = False,
    old: OldPolicy | None = None,
    observe: Callable[[Tensor], object] | None = None,
) -> TokenStatistics:
    """For `actions` [actions], each taken from its row of `states` [actions, width].

    `observe` sees each chunk of log-probabilities [rows, vocabulary] in turn, without gradients.
    """
    with torch.no_grad():  # Centring leaves the gradients as they are.
        centred = head.centred()
    kind = _FusedJob if old is None and head.softcap is None and kernels.usable(states.device) else _Job
    chunk, kept = _cells(gpu_memory(states.device) if states.is_cuda else None)
    job = kind(centred, actions, entropy, old, observe, chunk, kept if torch.is_grad_enabled() else 0)
    return TokenStatistics(*_ChunkedStatistics.apply(states, head.weight, head.bias, job))


Chunk = tuple[Tensor, ...]


@dataclass(frozen=True)
class _Job:
    """What is asked of the logits, and how one chunk of them gives it."""

    head: Head
    actions: Tensor
    entropy: bool
    old: OldPolicy | None
    observe: Callable[[Tensor], object] | None
    chunk_cells: int
    kept_cells: int

    def slices(self, states: Tensor) -> list[slice]:
        vocabulary = states.shape[1] if self.head.weight is None else len(self.head.weight)
        rows = max(self.chunk_cells // vocabulary, 1)
        if states.is_cuda and rows > GPU_TILE:
            rows = min(rows - rows % GPU_TILE, MOST_GPU_ROWS)
        return [slice(start, start + rows) for start in range(0, max(len(states), 1), rows)]

    def chunk(self, states: Tensor, rows: slice) -> Chunk:
        """The logits' offset [rows, 1], and the new and any old log-probabilities [rows, vocabulary]."""
        logits = self.head.logits(states[rows])
        log_p = logits.log_softmax(dim=1)
        old = [self.old.head.logits(self.old.states[rows]).log_softmax(dim=1)] if self.old else []
        return logits[:, :1] - log_p[:, :1], log_p, *old

    def measure(self, chunk: Chunk, rows: slice, results: TokenStatistics) -> None:
        log_p, log_q = chunk[1], chunk[-1]
        results.log_prob[rows] = log_p.gather(1, self.actions[rows, None])[:, 0]
        if self.observe:
            self.observe(log_p)
        if self.entropy:
            results.entropy[rows] = -log_p.exp().mul_(log_p).sum(dim=1)
        if self.old:
            first, second = (log_p, log_q) if self.old.direction == "new-old" else (log_q, log_p)
            results.kl[rows] = first.exp().mul_(first - second).sum(dim=1)

    def gradient(
        self,
        chunk: Chunk,
        rows: slice,
        upstream: TokenStatistics,
        entropy: Tensor,
        kl: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        """[rows, vocabulary] The gradient at the head's matrix product. The other tensors are [rows, 1].

        With p the new distribution and q the old, the derivatives by the logits are:
            log p(a): onehot(a) − p          KL(p ‖ q): p·(log p − log q − KL)
            entropy:  −p·(log p + H)         KL(q ‖ p): p − q
        """
        head, offset, log_p, log_q = self.head, chunk[0], chunk[1], chunk[-1]
        (d_log_prob, d_entropy, d_kl), direction = upstream, self.old.direction if self.old else None

        factor_of_p = -d_log_prob
        if self.entropy:
            factor_of_p = factor_of_p - d_entropy * (log_p + entropy)
        if direction == "new-old":
            factor_of_p = (log_p - log_q).sub_(kl).mul_(d_kl).add_(factor_of_p)
        elif direction == "old-new":
            factor_of_p = factor_of_p + d_kl

        gradient = log_p.exp().mul_(factor_of_p).scatter_add_(1, self.actions[rows, None], d_log_prob)
        if direction == "old-new":
            gradient -= d_kl * log_q.exp()
        if head.softcap is not None:
            gradient *= 1 - ((log_p + offset) * (head.temperature / head.softcap)).square()
        return gradient.to(dtype)


class _FusedJob(_Job):
    """The same through GPU kernels, which read the logits once each way. It has no KL and no softcap."""

    def chunk(self, states: Tensor, rows: slice) -> Chunk:
        """The log-sum-exp [rows] of the logits [rows, vocabulary], and their entropy [rows]."""
        from rlhf.kernels.logits import log_total_and_entropy

        logits = self.head.logits(states[rows]).contiguous()
        log_total, entropy = log_total_and_entropy(logits)
        return log_total, logits, entropy

    def measure(self, chunk: Chunk, rows: slice, results: TokenStatistics) -> None:
        log_total, logits, entropy = chunk
        results.log_prob[rows] = logits.gather(1, self.actions[rows, None])[:, 0] - log_total
        if self.observe:
            self.observe(logits - log_total[:, None])
        if self.entropy:
            results.entropy[rows] = entropy

    def gradient(
        self,
        chunk: Chunk,
        rows: slice,
        upstream: TokenStatistics,
        entropy: Tensor,
        kl: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        from rlhf.kernels.logits import logits_gradient

        by_row = torch.cat(
            [chunk[0][:, None], entropy, upstream.log_prob, upstream.entropy * self.entropy], 1
        )
        return logits_gradient(chunk[1], self.actions[rows], by_row, dtype)


class _ChunkedStatistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor | None, bias: Tensor | None, job: _Job
    ) -> tuple[Tensor, ...]:
        results = TokenStatistics(*(states.new_zeros(len(states), dtype=torch.float32) for _ in range(3)))
        ctx.job, ctx.kept, room = job, {}, job.kept_cells
        for rows in job.slices(states):
            job.measure(chunk := job.chunk(states, rows), rows, results)
            room -= chunk[1].numel() * (2 if job.old else 1)
            if room >= 0:
                ctx.kept[rows.start] = chunk
            del chunk
        ctx.save_for_backward(states, results.entropy, results.kl)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        job, (states, entropy, kl) = ctx.job, ctx.saved_tensors
        weight, factor = job.head.weight, job.head.scale / job.head.temperature
        d_states = torch.empty_like(states)
        d_weight = d_bias = None
        for rows in job.slices(states):
            chunk = ctx.kept.pop(rows.start, None) or job.chunk(states, rows)
            gradients = TokenStatistics(*(gradient[rows, None] * factor for gradient in upstream))
            d_products = job.gradient(
                chunk, rows, gradients, entropy[rows, None], kl[rows, None], states.dtype
            )
            del chunk
            if ctx.needs_input_grad[2]:
                d_bias = d_products.sum(dim=0, dtype=torch.float32) + (0 if d_bias is None else d_bias)
            d_states[rows] = d_products if weight is None else d_products @ weight
            if ctx.needs_input_grad[1]:
                d_weight = _add_product(d_weight, d_products.T, states[rows])
        return d_states, d_weight, d_bias, None


def _add_product(running: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """running + left @ right, kept in fp32 whatever the factors are in."""
    if left.is_cuda and left.dtype != torch.float32:
        if running is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(running, left, right, out_dtype=torch.float32, out=running)
    if running is None:
        return (left @ right).float()
    return running.addmm_(left, right) if left.dtype == running.dtype else running.add_(left @ right)
