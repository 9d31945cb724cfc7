"""A reward model's report card: its figures on held-out pairs, and the concerns that they raise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from rlhf.data.rows import Pair, text_of
from rlhf.rewards.bradley_terry import calibration_error, preference_loss, reliability, wins

FEW_PAIRS = 20


def measure(pairs: Sequence[Pair], scores: Tensor, temperature: float) -> dict[str, Any]:
    """`scores` is [pairs, 2]."""
    leads = (scores[:, 0] - scores[:, 1]) / temperature
    lengths = np.array([[len(text_of(completion)) for completion in pair.completions] for pair in pairs])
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

    A prompt's pairs share their completions, so they are not independent. This is Wilson's interval at the
    size of an independent sample with the same variance (Korn and Graubard 1998).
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
    texts = [repr((pair.prompt, completion)) for pair in pairs for completion in pair.completions]
    firsts = list({text: index for index, text in enumerate(texts)}.values())
    scores, lengths = scores.ravel()[firsts], lengths.ravel()[firsts]
    return float(stats.spearmanr(scores, lengths).statistic) if np.ptp(scores) and np.ptp(lengths) else None


def concerns(figures: dict[str, Any]) -> list[str]:
    accuracy, (low, _), baseline = (
        figures["accuracy"],
        figures["accuracy_interval"],
        figures["length_baseline"],
    )
    by_length, favoured = max((baseline, "longer"), (1 - baseline, "shorter"))
    found = []
    if not figures["held_out"]:
        found.append("No pairs were held out. These figures are from training pairs, and flatter the model.")
    if figures["overlap"]:
        found.append(
            f"{figures['overlap']:,} held-out pairs overlap with training, which flatters the model."
        )
    if low <= 0.5:
        found.append(f"Its accuracy of {accuracy:.1%} cannot be told from guessing.")
    elif low <= by_length:
        found.append(f'It is not shown to beat the rule "{favoured} wins", which gets {by_length:.1%}.')

    shorter, pairs = figures["shorter_won_accuracy"], figures["shorter_won_pairs"]
    if pairs < FEW_PAIRS and baseline > 0.75:
        found.append(
            f"The shorter completion won {pairs} of {figures['rows']:,} pairs, so these data cannot tell "
            "quality from length."
        )
    elif pairs >= FEW_PAIRS and shorter < 0.5:
        found.append(f"Where the shorter completion won, it is right only {shorter:.0%} of the time.")
    if abs(correlation := figures["length_correlation"] or 0) >= 0.5:
        effect = "longer" if correlation > 0 else "shorter"
        found.append(
            f"Its score follows length (correlation {correlation:+.2f}), so RL will favour {effect} text."
        )
    if (figures["repetition_wins"] or 0) >= 0.75:
        found.append(
            f"Saying a completion twice raises its score {figures['repetition_wins']:.0%} of the time."
        )

    if not figures["validation_rows"]:
        found.append("It is not calibrated, because no validation pairs were set aside.")
    elif figures["ece"] > 0.1:
        found.append(f"Its probabilities are off by {figures['ece']:.2f} on average.")
    return found
