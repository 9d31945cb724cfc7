"""The figures of a reward model's report card, from its scores on held-out pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from rlhf.data.rows import Pair, text_of
from rlhf.reward.preferences import calibration_error, preference_loss, reliability, wins


def measure(pairs: Sequence[Pair], scores: Tensor, temperature: float) -> dict[str, Any]:
    """`scores` is [pairs, 2]."""
    leads = (scores[:, 0] - scores[:, 1]) / temperature
    lengths = np.array([[len(text_of(reply)) for reply in pair.replies] for pair in pairs])
    right, longer = wins(leads).numpy(), (np.sign(lengths[:, 0] - lengths[:, 1]) + 1) / 2
    prompts = np.unique([repr(pair.prompt or pair.where) for pair in pairs], return_inverse=True)[1]
    shorter_won = longer == 0
    return {
        "accuracy": float(right.mean()),
        "accuracy_interval": accuracy_interval(right, prompts),
        "length_baseline": float(longer.mean()),
        "shorter_won_accuracy": float(right[shorter_won].mean()) if shorter_won.any() else None,
        "shorter_won_pairs": int(shorter_won.sum()),
        "length_correlation": _length_correlation(pairs, scores.numpy(), lengths),
        "ece": calibration_error(leads),
        "loss": float(preference_loss(leads).mean()),
        "temperature": temperature,
        "reliability": [bin_._asdict() for bin_ in reliability(leads)],
        "rows": len(pairs),
        "prompts": int(prompts.max()) + 1,
    }


def accuracy_interval(right: np.ndarray, prompts: np.ndarray) -> list[float]:
    """95%, for `right` [pairs] and the number of each pair's prompt.

    A prompt's pairs share their replies, so they count for less than their number. This is Wilson's interval
    at the size of an independent sample with the same variance (Korn and Graubard 1998).
    """
    accuracy, size, groups = float(right.mean()), float(len(right)), int(prompts.max()) + 1
    if groups == 1:
        return [0.0, 1.0]
    variance = np.square(np.bincount(prompts, right - accuracy)).sum() / size**2 * groups / (groups - 1)
    if groups < size:
        size = min(size, accuracy * (1 - accuracy) / variance) if variance > 0 else groups
    spread = float(stats.t.ppf(0.975, groups - 1)) ** 2 / size
    half = np.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4)
    return [float(np.clip((accuracy + spread / 2 + sign * half) / (1 + spread), 0, 1)) for sign in (-1, 1)]


def _length_correlation(pairs: Sequence[Pair], scores: np.ndarray, lengths: np.ndarray) -> float | None:
    """Spearman's, over distinct texts. `scores` and `lengths` are [pairs, 2]."""
    texts = [repr((pair.prompt, reply)) for pair in pairs for reply in pair.replies]
    firsts = list({text: place for place, text in enumerate(texts)}.values())
    scores, lengths = scores.ravel()[firsts], lengths.ravel()[firsts]
    return float(stats.spearmanr(scores, lengths).statistic) if np.ptp(scores) and np.ptp(lengths) else None
