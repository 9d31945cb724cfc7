"""The gradient of a loss over pairs, with each distinct text computed once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from rlhf.lm.packing import Ids
from rlhf.reward.scorer import Scorer, distinct

PairLoss = Callable[[Tensor, np.ndarray], Tensor]
"""From the scores [count, 2] of some of the pairs, and their places [count], to a scalar."""


def backward_pairs(scorer: Scorer, pairs: Sequence[list[Ids]], loss: PairLoss, budget: int) -> Tensor:
    """Adds to the scorer's gradients. Returns the scores, [pairs, 2]."""
    if not pairs:
        return torch.zeros(0, 2, device=scorer.model.device)
    texts, order = distinct([ids for pair in pairs for ids in pair])
    sides = np.array(order).reshape(-1, 2)
    # Pairs that are linked through shared texts must be in one backward pass.
    links = coo_array((np.ones(len(sides)), tuple(sides.T)), shape=(len(texts), len(texts)))
    count, cluster_of = connected_components(links, directed=False)
    clusters = [np.flatnonzero(cluster_of == cluster) for cluster in range(count)]
    scores = torch.zeros(len(texts), device=scorer.model.device)

    for batch in scorer.split([[texts[at] for at in cluster] for cluster in clusters], budget):
        own = np.concatenate([clusters[cluster] for cluster in batch])
        places = np.flatnonzero(np.isin(cluster_of[sides[:, 0]], batch))
        parts = scorer.split([[texts[at]] for at in own], budget)
        # A cluster past the budget is scored first, so that its texts can then go backward a few at a time.
        in_parts = len(parts) > 1 and len(batch) == 1 and len(own) > 2
        own_texts = [texts[at] for at in own]
        found = scorer.score_all(own_texts, budget).requires_grad_() if in_parts else scorer(own_texts)
        loss(scores.index_put((torch.as_tensor(own),), found)[sides[places]], places).backward()
        for part in parts if in_parts else ():
            assert found.grad is not None
            scorer([own_texts[at] for at in part]).backward(found.grad[part])
        scores[own] = found.detach()
    return scores[sides]
