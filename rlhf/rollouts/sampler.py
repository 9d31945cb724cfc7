"""The `Sampler` interface, and what all samplers share: random streams, the draw, and where to stop."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.models.chat import Renderer
from rlhf.models.language_model import LanguageModel
from rlhf.models.packing import Ids
from rlhf.rollouts.episode import FinishReason

DRAW_BLOCK = 256


@dataclass(frozen=True)
class Request:
    """One completion to sample."""

    prompt_ids: Ids
    max_new_tokens: int
    seed: Sequence[int]
    """It names the request's own random stream, so the result does not depend on the rest of the batch."""


@dataclass(frozen=True)
class Generation:
    """A sampler's answer to a request."""

    ids: Ids
    """As sampled. One that finished ends with its stop token, or with the end of its stop string."""
    log_probs: list[float]
    finish_reason: FinishReason
    policy_version: int
    hidden_states: Tensor | None = None
    """[tokens, width] What each token was drawn from, if that was asked for and is at hand."""


class Sampler(Protocol):
    """Token ids in, token ids out. `rollouts.engine.Engine` is the built-in one."""

    def generate(self, requests: Sequence[Request], hidden_states: bool = False) -> list[Generation]:
        """One generation for each request, in order."""

    def update_weights(self, model: LanguageModel, version: int) -> None:
        """Sample from `model`'s present weights from now on. They have taken `version` steps."""


class StopCriteria:
    """A completion ends at a stop token, or at the token that completes a stop string."""

    def __init__(self, renderer: Renderer, ids: Sequence[int], strings: Sequence[str] = ()) -> None:
        """Where the template ends a turn with ordinary text, that is a stop string too."""
        self.renderer, self.ids, self.strings = renderer, ids, [*strings, *renderer.stop_strings]

    def has_string_in_tail(self, ids: Ids, new: int) -> bool:
        """Whether one is found among the `new` last tokens, or reaches into them."""
        longest = max(len(string.encode()) for string in self.strings)
        return self._string_start(self.renderer.decode(ids[-new - longest :])) is not None

    def string_end(self, prompt: Ids, ids: Ids) -> int | None:
        """How many of `ids` it takes to complete a stop string, if any does."""

        def has_stopped(length: int) -> bool:
            return self._string_start(self._decode(prompt, ids[:length])) is not None

        if not (self.strings and has_stopped(len(ids))):
            return None
        return bisect_left(range(len(ids) + 1), True, key=has_stopped)

    def text(self, prompt: Ids, ids: Ids) -> str:
        """The completion as written, without its stop token or string."""
        text = self._decode(prompt, ids)
        return text[: self._string_start(text)]

    def _decode(self, prompt: Ids, ids: Ids) -> str:
        return self.renderer.decode_completion(prompt, ids[:-1] if ids and ids[-1] in self.ids else ids)

    def _string_start(self, text: str) -> int | None:
        return min((start for string in self.strings if (start := text.find(string)) >= 0), default=None)


def random_streams(seeds: Sequence[Sequence[int]], length: int) -> Tensor:
    """[seeds, length] Uniform numbers. Each row depends on its own seed alone."""
    rows = [np.random.default_rng(seed).random(length, dtype=np.float32) for seed in seeds]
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
    """Of `masses` [rows, bins] laid end to end: the bin at each of `uniforms` [rows, 1], and how far in."""
    edges = F.pad(masses.cumsum(dim=1), (1, 0))
    points = uniforms * edges[:, -1:]
    bins = (torch.searchsorted(edges, points, right=True) - 1).clamp_(0, masses.shape[1] - 1)
    start, end = edges.gather(1, bins), edges.gather(1, bins + 1)
    return bins, ((points - start) / (end - start)).clamp_(max=1 - 2**-24)
