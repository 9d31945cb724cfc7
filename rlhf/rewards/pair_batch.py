"""The gradient of a loss over pairs or single texts, with each distinct text computed once, by one process.

Pairs that are linked through shared texts form a cluster, whose scores the loss needs together. A cluster
that is too large for one pass is scored first, so that its texts can then go backward a few at a time.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from rlhf.models.packing import Ids, computed_tokens
from rlhf.models.scorer import Scorer, distinct
from rlhf.parallel.collectives import balance_by_tokens, gather, process_count

BatchLoss = Callable[[Tensor, np.ndarray], Tensor]
"""From the scores [count, sides] of some of the pairs, and their indices [count], to a scalar."""
Backward = Callable[[Tensor], None]
"""Adds the gradient of a scalar."""
# Scoring first costs a third more, so a cluster is spread over processes only well past a fair share.
SPREAD_PAST = 1.5


def backward_pairs(scorer: Scorer, pairs: Sequence[list[Ids]], loss: BatchLoss, backward: Backward) -> Tensor:
    """Every process gives all pairs, and gets their scores [pairs, sides] and its share of the gradient."""
    batch = _Batch(scorer, pairs, loss)
    costs = list(map(batch.cost, batch.clusters))
    most = SPREAD_PAST * sum(costs) / process_count()
    is_spread = [
        len(cluster) > 2 and cost > most for cluster, cost in zip(batch.clusters, costs, strict=True)
    ]
    whole = [at for at, spread in enumerate(is_spread) if not spread]
    local = [batch.clusters[whole[at]] for at in balance_by_tokens([costs[at] for at in whole])]

    spread = [
        text for cluster, spread in zip(batch.clusters, is_spread, strict=True) if spread for text in cluster
    ]
    gradients = batch.gradients(spread, scorer.score_together(batch.ids(spread))) if spread else {}
    local_gradients = {
        spread[at]: gradients[spread[at]] for at in balance_by_tokens(list(map(len, batch.ids(spread))))
    }

    scorer.budget.retrying(lambda: batch.backward(local, local_gradients, backward))
    scores = dict(gather(list(batch.scores.items())))
    return torch.tensor([scores[text] for text in range(len(batch.texts))])[batch.sides]


class _Batch:
    """A text is named by its index in `texts`."""

    def __init__(self, scorer: Scorer, pairs: Sequence[list[Ids]], loss: BatchLoss) -> None:
        self.scorer, self.loss = scorer, loss
        self.texts, order = distinct([ids for pair in pairs for ids in pair])
        self.sides = np.array(order).reshape(len(pairs), -1)
        links = coo_array(
            (np.ones(len(self.sides)), (self.sides[:, 0], self.sides[:, -1])), shape=(len(self.texts),) * 2
        )
        count, cluster_of = connected_components(links, directed=False)
        self.clusters = [np.flatnonzero(cluster_of == cluster).tolist() for cluster in range(count)]
        self.scores: dict[int, float] = {}

    def ids(self, texts: list[int]) -> list[Ids]:
        return [self.texts[text] for text in texts]

    def cost(self, texts: list[int]) -> int:
        return computed_tokens(sorted(self.ids(texts)), self.scorer.shares_prefixes)

    def backward(self, clusters: list[list[int]], gradients: dict[int, float], backward: Backward) -> None:
        """Through whole `clusters`, and through texts whose `gradients` are known."""
        scorer = self.scorer
        scorer.zero_grad()
        fit = [len(cluster) <= 2 or self.cost(cluster) <= scorer.budget.tokens for cluster in clusters]
        small = [cluster for cluster, fits in zip(clusters, fit, strict=True) if fits]
        for members in scorer.split(list(map(self.ids, small))):
            texts = [text for member in members for text in small[member]]
            backward(self._loss_of(texts, scorer(self.ids(texts))))

        large = [text for cluster, fits in zip(clusters, fit, strict=True) if not fits for text in cluster]
        gradients = gradients | self.gradients(large, scorer.score_all(self.ids(large)))
        waiting = list(gradients)
        for members in scorer.split([[ids] for ids in self.ids(waiting)]):
            scores = scorer(self.ids([waiting[member] for member in members]))
            backward(scores @ scores.new_tensor([gradients[waiting[member]] for member in members]))

    def gradients(self, texts: list[int], scores: Tensor) -> dict[int, float]:
        """The loss's derivative by each text's score, for whole clusters."""
        (gradients,) = torch.autograd.grad(self._loss_of(texts, scores.requires_grad_()), scores)
        return dict(zip(texts, gradients.tolist(), strict=True))

    def _loss_of(self, texts: list[int], scores: Tensor) -> Tensor:
        """A scalar, from the `scores` [texts] of whole clusters, which are also noted."""
        self.scores.update(zip(texts, scores.tolist(), strict=True))
        indices = np.flatnonzero(np.isin(self.sides[:, 0], texts))
        by_text = scores.new_zeros(len(self.texts)).index_put(
            (scores.new_tensor(texts, dtype=torch.long),), scores
        )
        return self.loss(by_text[self.sides[indices]], indices)
