"""A causal language model as a backbone and a head."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.models.backbone import Backbone, join_tails
from rlhf.models.head import Head, token_statistics
from rlhf.models.packing import Ids, run_padded, split_by_budget


@dataclass(frozen=True)
class TokenBatch:
    """Prompts and their sampled completions. Each token of a completion is an action."""

    prompts: list[Ids]
    completions: list[Ids]

    def __getitem__(self, rows: Tensor) -> "TokenBatch":
        chosen = rows.tolist()
        return TokenBatch([self.prompts[row] for row in chosen], [self.completions[row] for row in chosen])

    def contexts(self) -> tuple[list[Ids], list[int]]:
        """Sequences, and where their states start. A state ends just before the action taken in it."""
        sequences = [
            prompt + completion[:-1]
            for prompt, completion in zip(self.prompts, self.completions, strict=True)
        ]
        return sequences, [len(prompt) - 1 for prompt in self.prompts]

    def actions(self, device: torch.device) -> Tensor:
        """[actions]"""
        return torch.tensor([token for completion in self.completions for token in completion], device=device)

    def split(
        self, budget: int, backbone: Backbone, idle: Callable[["TokenBatch"], object]
    ) -> Iterable[Tensor]:
        """The row indices of micro-batches. A process that runs out of them gives `idle` a stand-in."""
        batches = split_by_budget([[ids] for ids in self.contexts()[0]], budget, backbone.packed)
        parts = [torch.tensor(rows, device=backbone.device) for rows in batches]
        return backbone.passes.evenly(parts, lambda: idle(TokenBatch([[0, 0]], [[0]])))


class LanguageModel(nn.Module):
    """Starts on the plain path. `models.checks` turns on each shortcut whose numbers agree with it."""

    def __init__(self, model: PreTrainedModel, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.backbone = Backbone(model)
        self.temperature = temperature
        self.chunks_head = False
        self.owns_decode_loop = False

    @property
    def head(self) -> Head:
        if self.chunks_head:
            return Head.of(self.model, self.temperature)
        return Head(weight=None, temperature=self.temperature)

    def forward(self, episodes: TokenBatch) -> tuple[Tensor, Tensor]:
        """For each action, the hidden state [actions, width] and what `head` takes [actions, features]."""
        sequences, starts = episodes.contexts()
        states = self.backbone(sequences, starts)
        return states, states if self.chunks_head else self.own_logits(sequences, starts)

    def own_logits(self, sequences: Sequence[Ids], starts: Sequence[int]) -> Tensor:
        """[states, vocabulary] from the model's plain forward pass."""
        device, at_once = self.backbone.device, self.backbone.passes.sharded
        rows = run_padded(
            lambda batch: self.model(**batch, use_cache=False).logits, sequences, 0, device, at_once
        )
        return join_tails(rows, sequences, starts)

    def log_prob(self, episodes: TokenBatch) -> Tensor:
        """[actions]"""
        _, features = self(episodes)
        return token_statistics(self.head, features, episodes.actions(features.device)).log_prob


def spread(by_action: Tensor, action_mask: Tensor) -> Tensor:
    """[actions, …] → [batch, time, …], with 0 outside `action_mask` [batch, time]."""
    return by_action.new_zeros(*action_mask.shape, *by_action.shape[1:]).index_put((action_mask,), by_action)
