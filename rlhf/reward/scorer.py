"""A sequence classifier's score for rows of ids."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.core.budget import Budget
from rlhf.core.distributed import gather, share_by_cost
from rlhf.core.passes import Passes
from rlhf.lm.check import choose_trunk_path, probes_for
from rlhf.lm.packing import Ids, split_by_budget
from rlhf.lm.padding import run_padded
from rlhf.lm.shortcuts import mismatch
from rlhf.lm.trunk import Trunk


class Scorer(nn.Module):
    """A decoder runs packed, with shared prefixes. An encoder runs its own forward pass, sorted by length."""

    def __init__(self, model: PreTrainedModel, longest: int, label: int = 0) -> None:
        super().__init__()
        self.model, self.label = model, label
        self.passes, self.budget = Passes(), Budget(512)
        self.trunk = Trunk(model) if isinstance(getattr(model, "score", None), nn.Linear) else None
        if self.trunk is not None and self._reads_last_token(self.trunk):
            choose_trunk_path(self.trunk, longest)
        else:
            self.trunk = None

    def place(self, passes: Passes, budget: Budget) -> None:
        self.passes, self.budget = passes, budget
        if self.trunk is not None:
            self.trunk.passes = passes

    def forward(self, sequences: list[Ids]) -> Tensor:
        """[sequences] in fp32: the one logit or, among several labels, the log-odds of `label`."""
        trunk = self.trunk
        logits = self.passes.run(
            lambda: self._own_scores(sequences) if trunk is None else self._trunk_scores(trunk, sequences)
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
        return self.trunk is not None and self.trunk.packed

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
                scores[batch] = self([texts[place] for place in batch])

        self.budget.retrying(fill)
        return scores[order]

    def score_together(self, sequences: Sequence[Ids]) -> Tensor:
        """The same, for sequences that every process has. Each scores a share."""
        texts, order = distinct(sequences)
        own = self.score_all([texts[place] for place in share_by_cost(list(map(len, texts)))])
        return own.new_tensor(gather(own.tolist()))[order]

    def _idle(self) -> None:
        score = self(probes_for(self.model.config)[:1])
        if torch.is_grad_enabled():
            (0 * score.sum()).backward()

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
            lambda batch: self.model(**batch).logits,
            sequences,
            self._pad_id or 0,
            self.model.device,
            self.passes.sharded,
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
