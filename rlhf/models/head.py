"""The language-model head: log-probabilities, entropy and exact KL, a chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.core.policy import KLDirection

# A CPU's fp32 product runs half as fast again when each block of the vocabulary stays in its cache.
CPU_BLOCK = 512
TYPICAL_OF_ROWS = 1024

CHUNK_CELLS = 2**24
# This many cells (512 MiB) stay in memory for the backward pass. It rebuilds the chunks beyond them.
KEPT_CELLS = 2**27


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
        if not states.is_cpu or states.dtype != torch.float32:
            return self.finish(F.linear(states, self.weight, self.bias))
        products = states.new_empty(len(states), len(self.weight))
        for block, weight in zip(products.split(CPU_BLOCK, dim=1), self.weight.split(CPU_BLOCK), strict=True):
            block.copy_(states @ weight.T)
        return self.finish(products if self.bias is None else products.add_(self.bias))

    def finish(self, products: Tensor) -> Tensor:
        """[states, vocabulary] What follows the matrix product, in fp32. May write over `products`."""
        logits, factor = products.float(), self.scale / self.temperature
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return logits if factor == 1 else logits.mul_(factor)

    def centred(self) -> "Head":
        """The same distribution and gradients, with less rounding in bf16.

        GPT-2's and Pythia's logits share an offset of tens to hundreds, where bf16 steps by 0.25 or more.
        Softmax ignores the offset, so a typical row is taken out of the weights before the product.
        """
        if self.weight is None or self.weight.dtype == torch.float32 or self.softcap is not None:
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
    job = _Job(centred, actions, entropy, old, observe, keeps=torch.is_grad_enabled())
    return TokenStatistics(*_ChunkedStatistics.apply(states, head.weight, head.bias, job))


class _Chunk(NamedTuple):
    log_p: Tensor
    """[rows, vocabulary]"""
    old_log_p: Tensor | None
    """[rows, vocabulary]"""
    offset: Tensor
    """[rows, 1] Added to `log_p`, it gives the logits back."""


@dataclass(frozen=True)
class _Job:
    head: Head
    actions: Tensor
    entropy: bool
    old: OldPolicy | None
    observe: Callable[[Tensor], object] | None
    keeps: bool

    def slices(self, states: Tensor) -> list[slice]:
        vocabulary = states.shape[1] if self.head.weight is None else len(self.head.weight)
        rows = max(CHUNK_CELLS // vocabulary, 1)
        return [slice(start, start + rows) for start in range(0, max(len(states), 1), rows)]

    def chunk(self, states: Tensor, rows: slice) -> _Chunk:
        logits = self.head.logits(states[rows])
        log_p = logits.log_softmax(dim=1)
        old_log_p = self.old.head.logits(self.old.states[rows]).log_softmax(dim=1) if self.old else None
        return _Chunk(log_p, old_log_p, logits[:, :1] - log_p[:, :1])


class _ChunkedStatistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor | None, bias: Tensor | None, job: _Job
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_prob, entropy, kl = (states.new_zeros(len(states), dtype=torch.float32) for _ in range(3))
        ctx.job, ctx.kept = job, {}
        room = KEPT_CELLS if job.keeps else 0
        for rows in job.slices(states):
            log_p, log_q, _ = chunk = job.chunk(states, rows)
            log_prob[rows] = log_p.gather(1, job.actions[rows, None])[:, 0]
            if job.observe:
                job.observe(log_p)
            if job.entropy:
                entropy[rows] = -log_p.exp().mul_(log_p).sum(dim=1)
            if job.old and log_q is not None:
                first, second = (log_p, log_q) if job.old.direction == "new-old" else (log_q, log_p)
                kl[rows] = first.exp().mul_(first - second).sum(dim=1)
            room -= log_p.numel() * (2 if job.old else 1)
            if room >= 0:
                ctx.kept[rows.start] = chunk
        ctx.save_for_backward(states, entropy, kl)
        return log_prob, entropy, kl

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        job, (states, entropy, kl) = ctx.job, ctx.saved_tensors
        weight = job.head.weight
        d_states = torch.empty_like(states)
        d_weight = d_bias = None
        for rows in job.slices(states):
            chunk = ctx.kept.pop(rows.start, None) or job.chunk(states, rows)
            gradients = TokenStatistics(*(gradient[rows, None] for gradient in upstream))
            d_products = _product_gradient(job, chunk, rows, gradients, entropy[rows, None], kl[rows, None])
            if ctx.needs_input_grad[2]:
                d_bias = d_products.sum(dim=0) + (0 if d_bias is None else d_bias)
            d_products = d_products.to(states.dtype)
            d_states[rows] = d_products if weight is None else d_products @ weight
            if ctx.needs_input_grad[1]:
                d_weight = _add_product(d_weight, d_products.T, states[rows])
        return d_states, d_weight, d_bias, None


def _product_gradient(
    job: _Job, chunk: _Chunk, rows: slice, upstream: TokenStatistics, entropy: Tensor, kl: Tensor
) -> Tensor:
    """[rows, vocabulary] The gradient at the head's matrix product. The other tensors are [rows, 1].

    With p the new distribution and q the old, the derivatives by the logits are:
        log p(a): onehot(a) − p          KL(p ‖ q): p·(log p − log q − KL)
        entropy:  −p·(log p + H)         KL(q ‖ p): p − q
    """
    head, (log_p, log_q, offset) = job.head, chunk
    d_log_prob, d_entropy, d_kl = (gradient * (head.scale / head.temperature) for gradient in upstream)
    direction = job.old.direction if job.old else None

    factor_of_p = -d_log_prob
    if job.entropy:
        factor_of_p = factor_of_p - d_entropy * (log_p + entropy)
    if direction == "new-old":
        assert log_q is not None
        factor_of_p = (log_p - log_q).sub_(kl).mul_(d_kl).add_(factor_of_p)
    elif direction == "old-new":
        factor_of_p = factor_of_p + d_kl

    gradient = log_p.exp().mul_(factor_of_p).scatter_add_(1, job.actions[rows, None], d_log_prob)
    if direction == "old-new":
        assert log_q is not None
        gradient -= d_kl * log_q.exp()
    if head.softcap is not None:
        gradient *= 1 - ((log_p + offset) * (head.temperature / head.softcap)).square()
    return gradient


def _add_product(running: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """running + left @ right, kept in fp32 whatever the factors are in."""
    if running is None:
        return (left @ right).float()
    return running.addmm_(left, right) if left.dtype == running.dtype else running.add_(left @ right)
