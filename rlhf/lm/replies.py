"""What every sampler returns, and the one way in which a token is drawn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlhf.lm.packing import Ids


@dataclass
class Replies:
    ids: list[Ids]
    """As sampled. A reply that finished ends with its stop token."""
    finished: list[bool]
    """False where the length limit cut the reply off."""
    log_prob: Tensor
    """[batch, time] Meaningless past a reply's end."""
    states: Tensor | None
    """[batch, time, width] The hidden state that each token was drawn from, if asked for and at hand."""

    @property
    def without_stops(self) -> list[Ids]:
        return [ids[:-1] if finished else ids for ids, finished in zip(self.ids, self.finished, strict=True)]

    @classmethod
    def cut_at_stops(
        cls, tokens: Tensor, stop_ids: Sequence[int], log_prob: Tensor, states: Tensor | None
    ) -> "Replies":
        """From `tokens` [batch, time], in which anything may follow a stop token."""
        stops = torch.isin(tokens, tokens.new_tensor(stop_ids))
        finished = stops.any(dim=1)
        lengths = torch.where(finished, stops.int().argmax(dim=1) + 1, tokens.shape[1])
        ids = [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
        return cls(ids, finished.tolist(), log_prob, states)


class Sampler(Protocol):
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Replies:
        """Sample from the policy's present weights. Row i's token t is decided by `uniforms[i, t]`."""


def random_streams(seed: Sequence[int], places: Iterable[int], length: int) -> Tensor:
    """[places, length] Uniform numbers that depend on the seed and the place, not on a row's neighbours."""
    rows = [np.random.default_rng([*seed, place]).random(length, dtype=np.float32) for place in places]
    return torch.from_numpy(np.array(rows, dtype=np.float32).reshape(-1, length))


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Logits [rows, vocabulary] in fp32 and uniforms [rows] → tokens and log-probabilities, both [rows]."""
    probabilities = logits.softmax(dim=1)
    cumulative = probabilities.cumsum(dim=1)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()
