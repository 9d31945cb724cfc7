"""A causal language model as a backbone and a head."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.models.backbone import Backbone, join_tails
from rlhf.models.head import Head, token_statistics
from rlhf.models.packing import Ids, run_padded, split_by_budget
from rlhf.parallel.collectives import Passes


@dataclass(frozen=True)
class TokenBatch:
    """Prompts and the tokens that follow them: a rollout's episodes, or the targets of SFT and DPO."""

    prompts: list[Ids]
    completions: list[Ids]
    action_masks: list[list[bool]] | None = None
    """For each token of each completion, whether it is an action. By default all are."""

    def __getitem__(self, rows: Tensor) -> "TokenBatch":
        chosen, masks = rows.tolist(), self.action_masks
        return TokenBatch(
            [self.prompts[row] for row in chosen],
            [self.completions[row] for row in chosen],
            None if masks is None else [masks[row] for row in chosen],
        )

    def contexts(self) -> tuple[list[Ids], list[int]]:
        """Sequences, and where their states start. A state ends just before the token chosen in it."""
        sequences = [prompt + ids[:-1] for prompt, ids in zip(self.prompts, self.completions, strict=True)]
        return sequences, [len(prompt) - 1 for prompt in self.prompts]

    def actions(self, device: torch.device) -> Tensor:
        """[actions]"""
        return self.at_actions(torch.tensor(list(chain(*self.completions)), dtype=torch.long, device=device))

    def states(self, backbone: Backbone) -> Tensor:
        """[actions, width] The hidden state in which each action was chosen."""
        return self.at_actions(backbone(*self.contexts()))

    def at_actions(self, by_token: Tensor) -> Tensor:
        """[completion tokens, …] → [actions, …]"""
        if self.action_masks is None or all(map(all, self.action_masks)):
            return by_token
        return by_token[torch.tensor(list(chain(*self.action_masks)), device=by_token.device)]

    def split(
        self, budget: int, backbone: Backbone, idle: Callable[["TokenBatch"], object]
    ) -> Iterable[Tensor]:
        """The row indices of micro-batches. A process that runs out of them gives `idle` a stand-in."""
        batches = split_by_budget([[ids] for ids in self.contexts()[0]], budget, backbone.packed)
        parts = [torch.tensor(rows, device=backbone.device) for rows in batches]
        return backbone.passes.evenly(parts, lambda: idle(TokenBatch([[0, 0]], [[0]])))


class LanguageModel(nn.Module):
    """A causal language model. It starts on the plain path, until `models.checks` turns on the fast ones."""

    def __init__(self, model: PreTrainedModel, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.backbone = Backbone(model)
        self.temperature = temperature
        self.chunks_head = False
        self.owns_decode_loop = False
        self.pages_cache = False

    def set_passes(self, passes: Passes) -> None:
        self.backbone.passes = passes

    @property
    def head(self) -> Head:
        if self.chunks_head:
            return Head.of(self.model, self.temperature)
        return Head(weight=None, temperature=self.temperature)

    def forward(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """For each action, the hidden state [actions, width] and what `head` takes [actions, features]."""
        states = batch.states(self.backbone)
        return states, states if self.chunks_head else batch.at_actions(self.own_logits(*batch.contexts()))

    def own_logits(self, sequences: Sequence[Ids], starts: Sequence[int]) -> Tensor:
        """[states, vocabulary] from the model's plain forward pass."""
        device, at_once = self.backbone.device, self.backbone.passes.sharded
        rows = run_padded(
            lambda batch: self.model(**batch, use_cache=False).logits, sequences, 0, device, at_once
        )
        return join_tails(rows, sequences, starts)

    def log_prob(self, batch: TokenBatch, observe: Callable[[Tensor], object] | None = None) -> Tensor:
        """[actions] `observe` is that of `token_statistics`."""
        _, features = self(batch)
        return token_statistics(self.head, features, batch.actions(features.device), observe=observe).log_prob


def scatter_actions(by_action: Tensor, action_mask: Tensor) -> Tensor:
    """[actions, …] → [batch, time, …], with 0 outside `action_mask` [batch, time]."""
    return by_action.new_zeros(*action_mask.shape, *by_action.shape[1:]).index_put((action_mask,), by_action)
