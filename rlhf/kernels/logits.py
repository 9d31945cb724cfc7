"""What is computed from fp32 logits, each in one pass over them: statistics, their gradient, and a draw."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def _load_block(logits, row, block, vocabulary, BLOCK: tl.constexpr):
    columns = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + row * vocabulary + columns, columns < vocabulary, -float("inf")), columns


@triton.jit
def _summarise(logits, log_masses, entropies, vocabulary, BLOCK: tl.constexpr):
    row, block = tl.program_id(1).to(tl.int64), tl.program_id(0)
    values, _ = _load_block(logits, row, block, vocabulary, BLOCK)
    most = tl.maximum(tl.max(values, 0), -1e30)
    masses = tl.exp(values - most)
    total = tl.sum(masses, 0)
    mean = tl.sum(masses * tl.maximum(values - most, -1e30), 0) / total
    cell = row * tl.num_programs(0) + block
    tl.store(log_masses + cell, most + tl.log(total))
    tl.store(entropies + cell, tl.where(total == 0, 0, tl.log(total) - mean))


def _by_block(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's log-sum-exp, and the entropy within it. Both are [rows, blocks]."""
    rows, vocabulary = logits.shape
    shape = rows, triton.cdiv(vocabulary, BLOCK)
    results = logits.new_empty(shape), logits.new_empty(shape)
    _summarise[shape[::-1]](logits, *results, vocabulary, BLOCK)
    return results


def log_total_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous logits [rows, vocabulary] → their log-sum-exp and their entropy, both [rows]."""
    log_masses, entropies = _by_block(logits)
    shares = log_masses.softmax(dim=1)
    return log_masses.logsumexp(dim=1), (shares * entropies - shares.xlogy(shares)).sum(dim=1)


@triton.jit
def _gradient(logits, actions, by_row, result, vocabulary, BLOCK: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    values, columns = _load_block(logits, row, tl.program_id(0), vocabulary, BLOCK)
    log_p, entropy = tl.maximum(values - tl.load(by_row + 4 * row), -1e30), tl.load(by_row + 4 * row + 1)
    d_log_prob, d_entropy = tl.load(by_row + 4 * row + 2), tl.load(by_row + 4 * row + 3)
    p = tl.exp(log_p)
    gradient = d_log_prob * ((columns == tl.load(actions + row)).to(tl.float32) - p)
    gradient -= d_entropy * (p * (log_p + entropy))
    tl.store(result + row * vocabulary + columns, gradient, columns < vocabulary)


def logits_gradient(logits: Tensor, actions: Tensor, by_row: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, vocabulary] in `dtype`, for `actions` [rows].

    `by_row` [rows, 4] holds the log-sum-exp, the entropy, and the gradients at log p(action) and the entropy.
    """
    result, (rows, vocabulary) = torch.empty_like(logits, dtype=dtype), logits.shape
    _gradient[triton.cdiv(vocabulary, BLOCK), rows](logits, actions, by_row, result, vocabulary, BLOCK)
    return result


@triton.jit
def _locate(masses, uniform):
    """Of `masses` laid end to end: the bin at `uniform`, which is never an empty one, and how far in."""
    bins, ends = tl.arange(0, masses.shape[0]), tl.cumsum(masses, 0)
    point = uniform * tl.max(ends, 0)
    last = tl.max(tl.where(masses > 0, bins, 0), 0)
    found = tl.min(tl.where((ends > point) & (masses > 0), bins, last), 0)
    mass, end = tl.sum(tl.where(bins == found, masses, 0), 0), tl.sum(tl.where(bins == found, ends, 0), 0)
    return found, 1 - (end - point) / mass


@triton.jit
def _draw(
    logits, log_masses, uniforms, tokens, log_probs, vocabulary, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    row, count, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, BLOCK), tl.arange(0, BLOCKS)
    by_block = tl.load(log_masses + row * count + blocks, blocks < count, -float("inf"))
    most = tl.max(by_block, 0)
    masses = tl.exp(by_block - most)
    block, within = _locate(masses, tl.load(uniforms + row))
    values, _ = _load_block(logits, row, block, vocabulary, BLOCK)
    index, _within = _locate(tl.exp(values - tl.max(values, 0)), within)
    token = block * BLOCK + index
    tl.store(tokens + row, token)
    tl.store(log_probs + row, tl.load(logits + row * vocabulary + token) - most - tl.log(tl.sum(masses, 0)))


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Logits [rows, vocabulary] and uniforms [rows] → tokens and log-probabilities, both [rows]."""
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    log_masses, _ = _by_block(logits)
    results = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)
    blocks = triton.next_power_of_2(max(log_masses.shape[1], 2))
    _draw[(rows,)](logits, log_masses, uniforms.contiguous(), *results, vocabulary, BLOCK, blocks)
    return results
