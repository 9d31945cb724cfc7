"""The `Sampler` interface, and what all samplers share: random streams, the draw, and stop strings."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.models.chat import Renderer
from rlhf.models.packing import Ids

DRAW_BLOCK = 256


@dataclass
class Generations:
    ids: list[Ids]
    """As sampled. A completion that finished ends with its stop token."""
    finished: list[bool]
    """False where the length limit cut the completion off."""
    log_prob: Tensor
    """[batch, time] Meaningless past a completion's end."""
    states: Tensor | None
    """[batch, time, width] The hidden state that each token was drawn from, if asked for and at hand."""

    @property
    def without_stops(self) -> list[Ids]:
        return [ids[:-1] if finished else ids for ids, finished in zip(self.ids, self.finished, strict=True)]

    @classmethod
    def cut_at_stops(
        cls, tokens: Tensor, stop_ids: Sequence[int], log_prob: Tensor, states: Tensor | None
    ) -> "Generations":
        """From `tokens` [batch, time], in which anything may follow a stop token."""
        stops = torch.isin(tokens, tokens.new_tensor(stop_ids))
        finished = stops.any(dim=1)
        lengths = torch.where(finished, stops.int().argmax(dim=1) + 1, tokens.shape[1])
        ids = [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
        return cls(ids, finished.tolist(), log_prob, states)


class Sampler(Protocol):
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Generations:
        """Sample from the policy's present weights. Row i's token t is decided by `uniforms[i, t]`."""


def random_streams(seed: Sequence[int], indices: Iterable[int], length: int) -> Tensor:
    """[places, length] Uniform numbers that depend on the seed and the place, not on a row's neighbours."""
    rows = [np.random.default_rng([*seed, index]).random(length, dtype=np.float32) for index in indices]
    return torch.from_numpy(np.array(rows, dtype=np.float32).reshape(-1, length))


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Logits [rows, vocabulary] in fp32 and uniforms [rows] → tokens and log-probabilities, both [rows]."""
    probabilities = logits.softmax(dim=1)
    # First a block and then its token, since a running sum over the whole vocabulary is slow.
    missing = -logits.shape[1] % DRAW_BLOCK
    blocks = (F.pad(probabilities, (0, missing)) if missing else probabilities).unflatten(1, (-1, DRAW_BLOCK))
    block, within = _locate(blocks.sum(dim=2), uniforms[:, None])
    index, _ = _locate(blocks.gather(1, block[:, :, None].expand(-1, 1, DRAW_BLOCK))[:, 0], within)
    tokens = (block * DRAW_BLOCK + index).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def _locate(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Of `masses` [rows, cells] laid end to end: the cell at each of `uniforms` [rows, 1], and how far in."""
    edges = F.pad(masses.cumsum(dim=1), (1, 0))
    points = uniforms * edges[:, -1:]
    cells = (torch.searchsorted(edges, points, right=True) - 1).clamp_(0, masses.shape[1] - 1)
    start, end = edges.gather(1, cells), edges.gather(1, cells + 1)
    return cells, ((points - start) / (end - start)).clamp_(max=1 - 2**-24)


@dataclass(frozen=True)
class StopStrings:
    renderer: Renderer
    strings: Sequence[str]

    def is_in_tail(self, ids: Ids, new: int) -> bool:
        """Whether one is found among the `new` last tokens, or reaches into them."""
        longest = max(len(string.encode()) for string in self.strings)
        return self._start_in(self.renderer.decode(ids[-new - longest :])) is not None

    def finish(self, prompts: list[Ids], completions: Generations) -> tuple[Generations, list[str]]:
        """The completions cut at their stop strings, and each one's text without its stop token or string."""
        ids, finished, texts = list(completions.ids), list(completions.finished), []
        for row, (prompt, written) in enumerate(zip(prompts, completions.without_stops, strict=True)):
            text = self.renderer.decode_completion(prompt, written)
            if self._start_in(text) is not None:
                ids[row], finished[row] = written[: self._length(prompt, written)], True
                text = self.renderer.decode_completion(prompt, ids[row])
            texts.append(text[: self._start_in(text)])
        return replace(completions, ids=ids, finished=finished), texts

    def _length(self, prompt: Ids, ids: Ids) -> int:
        def has_stopped(length: int) -> bool:
            return self._start_in(self.renderer.decode_completion(prompt, ids[:length])) is not None

        return bisect_left(range(len(ids) + 1), True, key=has_stopped)

    def _start_in(self, text: str) -> int | None:
        return min((at for string in self.strings if (at := text.find(string)) >= 0), default=None)
