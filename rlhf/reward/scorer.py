"""A sequence classifier's score for rows of ids."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.lm.check import choose_trunk_path, mismatch, probes_for
from rlhf.lm.packing import Ids, split_by_budget
from rlhf.lm.padding import run_padded
from rlhf.lm.trunk import Trunk


class Scorer(nn.Module):
    """A decoder runs packed, with shared prefixes. An encoder runs its own forward pass, sorted by length."""

    def __init__(self, model: PreTrainedModel, longest: int, label: int = 0) -> None:
        super().__init__()
        self.model, self.label = model, label
        self.trunk = Trunk(model) if isinstance(getattr(model, "score", None), nn.Linear) else None
        if self.trunk is not None and self._reads_last_token(self.trunk):
            choose_trunk_path(self.trunk, longest)
        else:
            self.trunk = None

    def forward(self, sequences: list[Ids]) -> Tensor:
        """[sequences] in fp32: the one logit or, among several labels, the log-odds of `label`."""
        logits = (
            self._own_scores(sequences) if self.trunk is None else self._trunk_scores(self.trunk, sequences)
        )
        if logits.shape[1] == 1 or self.model.config.problem_type in (
            "multi_label_classification",
            "regression",
        ):
            return logits[:, self.label]
        others = [label for label in range(logits.shape[1]) if label != self.label]
        return logits[:, self.label] - logits[:, others].logsumexp(dim=1)

    def split(self, groups: Sequence[Sequence[Ids]], budget: int) -> list[list[int]]:
        """Indices of `groups`, in micro-batches."""
        return split_by_budget(groups, budget, shares=self.trunk is not None and self.trunk.packed)

    @torch.no_grad()
    def score_all(self, sequences: Sequence[Ids], budget: int) -> Tensor:
        """[sequences] for any number of them, a micro-batch at a time. Each distinct one is computed once."""
        texts, order = distinct(sequences)
        scores = torch.zeros(len(texts), device=self.model.device)
        for batch in self.split([[ids] for ids in texts], budget):
            scores[batch] = self([texts[place] for place in batch])
        return scores[order]

    @property
    def _pad_id(self) -> int | None:
        return self.model.config.get_text_config().pad_token_id

    def _trunk_scores(self, trunk: Trunk, sequences: list[Ids]) -> Tensor:
        """[sequences, labels] Read where transformers reads it: at the last token that is not the pad id."""
        pad_id, head = self._pad_id, self.model.score
        ends = [next((at for at in reversed(range(len(ids))) if ids[at] != pad_id), 0) for ids in sequences]
        states = trunk([ids[: end + 1] for ids, end in zip(sequences, ends, strict=True)], ends)
        return F.linear(states.float(), head.weight.float(), None if head.bias is None else head.bias.float())

    def _own_scores(self, sequences: list[Ids]) -> Tensor:
        """[sequences, labels]"""
        rows = run_padded(
            lambda batch: self.model(**batch).logits, sequences, self._pad_id or 0, self.model.device
        )
        return torch.stack(rows).float()

    @torch.no_grad()
    def _reads_last_token(self, trunk: Trunk) -> bool:
        probes = probes_for(trunk.config)
        expected = torch.cat([self._own_scores([ids]) for ids in probes])
        return mismatch(lambda: self._trunk_scores(trunk, probes), expected) is None


def distinct(sequences: Sequence[Ids]) -> tuple[list[Ids], list[int]]:
    """Each different sequence once, and the place among those of each given one."""
    places: dict[tuple[int, ...], int] = {}
    order = [places.setdefault(tuple(ids), len(places)) for ids in sequences]
    return [list(ids) for ids in places], order
