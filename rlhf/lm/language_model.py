"""A causal language model as a trunk and a head."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.lm.chunked import token_statistics
from rlhf.lm.head import Head
from rlhf.lm.packing import Ids, split_by_budget
from rlhf.lm.padding import run_padded
from rlhf.lm.trunk import Trunk, join_tails


@dataclass(frozen=True)
class Episodes:
    """Prompts and their sampled replies. Each token of a reply is an action."""

    prompts: list[Ids]
    replies: list[Ids]

    def __getitem__(self, rows: Tensor) -> "Episodes":
        chosen = rows.tolist()
        return Episodes([self.prompts[row] for row in chosen], [self.replies[row] for row in chosen])

    def contexts(self) -> tuple[list[Ids], list[int]]:
        """Sequences, and where their states start. A state ends just before the action taken in it."""
        sequences = [prompt + reply[:-1] for prompt, reply in zip(self.prompts, self.replies, strict=True)]
        return sequences, [len(prompt) - 1 for prompt in self.prompts]

    def actions(self, device: torch.device) -> Tensor:
        """[actions]"""
        return torch.tensor([token for reply in self.replies for token in reply], device=device)

    def split(self, budget: int, trunk: Trunk, idle: Callable[["Episodes"], object]) -> Iterable[Tensor]:
        """The row indices of micro-batches. A process that runs out of them gives `idle` a stand-in."""
        batches = split_by_budget([[ids] for ids in self.contexts()[0]], budget, trunk.packed)
        parts = [torch.tensor(rows, device=trunk.device) for rows in batches]
        return trunk.passes.evenly(parts, lambda: idle(Episodes([[0, 0]], [[0]])))


class LanguageModel(nn.Module):
    """Starts on the plain path. `lm.check` turns on each shortcut whose numbers agree with it."""

    def __init__(self, model: PreTrainedModel, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.trunk = Trunk(model)
        self.temperature = temperature
        self.chunks_head = False
        self.owns_decode_loop = False

    @property
    def head(self) -> Head:
        if self.chunks_head:
            return Head.of(self.model, self.temperature)
        return Head(weight=None, temperature=self.temperature)

    def forward(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """For each action, the hidden state [actions, width] and what `head` takes [actions, features]."""
        sequences, starts = episodes.contexts()
        states = self.trunk(sequences, starts)
        return states, states if self.chunks_head else self.own_logits(sequences, starts)

    def own_logits(self, sequences: Sequence[Ids], starts: Sequence[int]) -> Tensor:
        """[states, vocabulary] from the model's plain forward pass."""
        device, at_once = self.trunk.device, self.trunk.passes.sharded
        rows = run_padded(
            lambda batch: self.model(**batch, use_cache=False).logits, sequences, 0, device, at_once
        )
        return join_tails(rows, sequences, starts)

    def log_prob(self, episodes: Episodes) -> Tensor:
        """[actions]"""
        _, features = self(episodes)
        return token_statistics(self.head, features, episodes.actions(features.device)).log_prob


def spread(by_action: Tensor, action_mask: Tensor) -> Tensor:
    """[actions, …] → [batch, time, …], with 0 outside `action_mask` [batch, time]."""
    return by_action.new_zeros(*action_mask.shape, *by_action.shape[1:]).index_put((action_mask,), by_action)
