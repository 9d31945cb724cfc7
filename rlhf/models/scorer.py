"""A sequence classifier's score for rows of ids."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.core.token_budget import TokenBudget
from rlhf.models.backbone import Backbone
from rlhf.models.chat import PairIds
from rlhf.models.checks import choose_backbone_path, mismatch, probes_for
from rlhf.models.packing import Ids, run_padded, split_by_budget
from rlhf.parallel.collectives import Passes, balance_by_tokens, gather


class Scorer(nn.Module):
    """A decoder runs packed, with shared prefixes. An encoder runs its own forward pass, sorted by length."""

    def __init__(self, model: PreTrainedModel, label: int = 0) -> None:
        super().__init__()
        self.model, self.label = model, label
        self.passes, self.budget = Passes(), TokenBudget(512)
        head = getattr(model, "score", None)
        head = getattr(head, "original_module", head)  # peft wraps a head that an adapter replaces.
        self.backbone = Backbone(model) if isinstance(head, nn.Linear) else None

    def choose_path(self, longest: int) -> None:
        """The start-up check, for texts of up to `longest` tokens."""
        if self.backbone is not None and self._reads_last_token(self.backbone):
            choose_backbone_path(self.backbone, longest)
        else:
            self.backbone = None

    def set_passes(self, passes: Passes) -> None:
        self.passes = passes
        if self.backbone is not None:
            self.backbone.passes = passes

    def forward(self, sequences: list[Ids]) -> Tensor:
        """[sequences] in fp32: the one logit or, among several labels, the log-odds of `label`."""
        backbone = self.backbone
        logits = self.passes.run(
            lambda: (
                self._plain_scores(sequences)
                if backbone is None
                else self._backbone_scores(backbone, sequences)
            )
        )
        if logits.shape[1] == 1 or self.model.config.problem_type in (
            "multi_label_classification",
            "regression",
        ):
            return logits[:, self.label]
        others = [label for label in range(logits.shape[1]) if label != self.label]
        return logits[:, self.label] - logits[:, others].logsumexp(dim=1)

    @property
    def shares_prefixes(self) -> bool:
        return self.backbone is not None and self.backbone.packed

    def split(self, groups: Sequence[Sequence[Ids]]) -> Iterable[list[int]]:
        """Indices of `groups`, in micro-batches. The caller gives each one pass."""
        return self.passes.evenly(
            split_by_budget(groups, self.budget.tokens, self.shares_prefixes), self._idle
        )

    @torch.no_grad()
    def score_all(self, sequences: Sequence[Ids]) -> Tensor:
        """[sequences] for any number of them, a micro-batch at a time. Each distinct one is computed once."""
        texts, order = distinct(sequences)
        scores = torch.zeros(len(texts), device=self.model.device)

        def fill() -> None:
            for batch in self.split([[ids] for ids in texts]):
                scores[batch] = self([texts[index] for index in batch])

        self.budget.retrying(fill)
        return scores[order]

    def score_together(self, sequences: Sequence[Ids]) -> Tensor:
        """The same, for sequences that every process has. Each scores a shard."""
        texts, order = distinct(sequences)
        shard = self.score_all([texts[index] for index in balance_by_tokens(list(map(len, texts)))])
        return shard.new_tensor(gather(shard.tolist()))[order]

    def _idle(self) -> None:
        score = self(probes_for(self.model.config)[:1])
        if torch.is_grad_enabled():
            (0 * score.sum()).backward()

    @property
    def _pad_id(self) -> int | None:
        return self.model.config.get_text_config().pad_token_id

    def _backbone_scores(self, backbone: Backbone, sequences: list[Ids]) -> Tensor:
        """[sequences, labels] Read where transformers reads it: at the last token that is not the pad id."""
        pad_id, head = self._pad_id, self.model.score
        ends = [next((at for at in reversed(range(len(ids))) if ids[at] != pad_id), 0) for ids in sequences]
        states = backbone([ids[: end + 1] for ids, end in zip(sequences, ends, strict=True)], ends)
        return F.linear(states.float(), head.weight.float(), None if head.bias is None else head.bias.float())

    def _plain_scores(self, sequences: list[Ids]) -> Tensor:
        """[sequences, labels]"""
        forward, rows = self._logits, list[Any](sequences)
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            forward, rows = self._logits_with_token_types, list(map(_with_token_types, sequences))
        logits = run_padded(forward, rows, self._pad_id or 0, self.model.device, self.passes.sharded)
        return torch.stack(logits).float()

    def _logits(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).logits

    def _logits_with_token_types(self, batch: dict[str, Tensor]) -> Tensor:
        """[batch, labels] from tensors [batch, time, 2], which were padded as pairs of an id and its type."""
        (ids, types), mask = batch["input_ids"].unbind(dim=2), batch["attention_mask"][..., 0]
        return self.model(input_ids=ids, attention_mask=mask, token_type_ids=types * mask).logits

    @torch.no_grad()
    def _reads_last_token(self, backbone: Backbone) -> bool:
        probes = probes_for(backbone.config)
        expected = torch.cat([self._plain_scores([ids]) for ids in probes])
        return mismatch(lambda: self._backbone_scores(backbone, probes), expected) is None


def _with_token_types(ids: Ids) -> list[tuple[int, int]]:
    return list(zip(ids, ids.token_types if isinstance(ids, PairIds) else [0] * len(ids), strict=True))


def distinct(sequences: Sequence[Ids]) -> tuple[list[Ids], list[int]]:
    """Each different sequence once, and the index among those of each given one."""
    indices: dict[tuple[int, ...], int] = {}
    order = [indices.setdefault(tuple(ids), len(indices)) for ids in sequences]
    return list(dict(zip(order, sequences, strict=True)).values()), order
