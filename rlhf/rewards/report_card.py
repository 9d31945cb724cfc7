"""A reward model's report card: its figures on held-out rows, and the concerns that they raise."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from rlhf.data.rows import CompletionRow, Pair, written_text
from rlhf.rewards.bradley_terry import Bin, binned, mean_gap, preference_loss, reliability, wins

FEW_PAIRS = 20
LOW_KAPPA = 0.2
Rows = Sequence[Pair] | Sequence[CompletionRow]


def measure(pairs: Sequence[Pair], scores: Tensor, temperature: float) -> dict[str, Any]:
    """`scores` is [pairs, 2]."""
    differences, lengths = (scores[:, 0] - scores[:, 1]) / temperature, _lengths(pairs)
    right, longer = wins(differences).numpy(), (np.sign(lengths[:, 0] - lengths[:, 1]) + 1) / 2
    shorter_won = longer == 0
    return {
        "accuracy": float(right.mean()),
        "accuracy_interval": accuracy_interval(right, _prompt_ids(pairs)),
        "length_baseline": float(longer.mean()),
        "shorter_won_accuracy": float(right[shorter_won].mean()) if shorter_won.any() else None,
        "shorter_won_pairs": int(shorter_won.sum()),
        "loss": float(preference_loss(differences).mean()),
    } | _common_figures(pairs, scores, reliability(differences))


def measure_thumbs(rows: Sequence[CompletionRow], logits: Tensor, targets: Tensor) -> dict[str, Any]:
    """From calibrated `logits` [rows], and `targets` [rows], which are 1 for a thumb up and otherwise 0."""
    right, share = wins(logits * (2 * targets - 1)).numpy(), float(targets.mean())
    return {
        "accuracy": float(right.mean()),
        "accuracy_interval": accuracy_interval(right, _prompt_ids(rows)),
        "majority_baseline": max(share, 1 - share),
        "auc": concordance(logits.numpy(), targets.numpy()),
        "auc_interval": _concordance_interval(rows, logits.numpy(), targets.numpy()),
    } | _rated_figures(rows, logits, targets)


def measure_ratings(rows: Sequence[CompletionRow], logits: Tensor, targets: Tensor) -> dict[str, Any]:
    """From calibrated `logits` [rows], and `targets` [rows], which are the ratings from 0 to 1."""
    ratings = np.array([row.rating for row in rows])
    return {
        "accuracy": concordance(logits.numpy(), ratings),
        "accuracy_interval": _concordance_interval(rows, logits.numpy(), ratings),
        "rating_correlation": _spearman(logits.numpy(), ratings),
    } | _rated_figures(rows, logits, targets)


def _rated_figures(rows: Sequence[CompletionRow], logits: Tensor, targets: Tensor) -> dict[str, Any]:
    return {
        "length_baseline": concordance(_lengths(rows)[:, 0], np.array([row.rating for row in rows], float)),
        "loss": float(preference_loss(logits, targets).mean()),
    } | _common_figures(rows, logits, binned(logits.sigmoid(), targets))


def _common_figures(rows: Rows, scores: Tensor, bins: list[Bin]) -> dict[str, Any]:
    """`scores` holds one for each completion of each row."""
    texts = [repr((row.prompt, completion)) for row in rows for completion in row.completions]
    distinct = list({text: index for index, text in enumerate(texts)}.values())
    return {
        "length_correlation": _spearman(scores.numpy().ravel()[distinct], _lengths(rows).ravel()[distinct]),
        "ece": mean_gap(bins),
        "reliability": [bin_._asdict() for bin_ in bins],
        "rows": len(rows),
        "prompts": int(_prompt_ids(rows).max()) + 1,
    }


def _lengths(rows: Rows) -> np.ndarray:
    """[rows, completions] In characters."""
    return np.array([[len(written_text(completion)) for completion in row.completions] for row in rows])


def _prompt_ids(rows: Rows) -> np.ndarray:
    """[rows] From 0 up. A row without a prompt counts as one."""
    ids: dict[str, int] = {}
    return np.array([ids.setdefault(repr(row.prompt or row.where), len(ids)) for row in rows])


def _spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    return float(stats.spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else None


def _unequal_pairs(values: np.ndarray) -> float:
    counts = np.unique(values, return_counts=True)[1].astype(float)
    return float(counts.sum() ** 2 - np.square(counts).sum()) / 2


def concordance(scores: np.ndarray, ratings: np.ndarray) -> float | None:
    """Of all pairs of rows with different `ratings` [rows], the share that `scores` [rows] order rightly.

    Equal scores count as half. For thumbs it is the AUC. Kendall's tau-b gives it in n log n.
    """
    if not (compared := _unequal_pairs(ratings)):
        return None
    if not (ordered := _unequal_pairs(scores)):
        return 0.5
    return float(
        np.clip((1 + stats.kendalltau(scores, ratings).statistic * (ordered / compared) ** 0.5) / 2, 0, 1)
    )


def _concordance_interval(rows: Rows, scores: np.ndarray, ratings: np.ndarray) -> list[float] | None:
    """95%, and cautious: that of the independent pairs that could be formed from one row of each prompt."""
    if (share := concordance(scores, ratings)) is None:
        return None
    prompts, count = int(_prompt_ids(rows).max()) + 1, len(rows)
    return _wilson(share, prompts * _unequal_pairs(ratings) / (count * (count - 1)), prompts)


def accuracy_interval(right: np.ndarray, prompts: np.ndarray) -> list[float]:
    """95%, for `right` [rows] and the id of each row's prompt.

    A prompt's pairs share their completions, so they are not independent. This is Wilson's interval at the
    size of an independent sample with the same variance (Korn and Graubard 1998).
    """
    accuracy, size, groups = float(right.mean()), float(len(right)), int(prompts.max()) + 1
    if 1 < groups < size:
        variance = np.square(np.bincount(prompts, right - accuracy)).sum() / size**2 * groups / (groups - 1)
        size = min(size, accuracy * (1 - accuracy) / variance) if variance > 0 else groups
    return _wilson(accuracy, size, groups)


def _wilson(share: float, size: float, groups: int) -> list[float]:
    """With Student's t in place of the normal quantile, since there may be few groups."""
    if groups == 1:
        return [0.0, 1.0]
    spread = float(stats.t.ppf(0.975, groups - 1)) ** 2 / size
    half = np.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return [float(np.clip((share + spread / 2 + sign * half) / (1 + spread), 0, 1)) for sign in (-1, 1)]


def concerns(figures: dict[str, Any]) -> list[str]:
    """What stands against optimising the model, in plain words."""
    unit, found = "pairs" if figures["feedback"] == "pairs" else "rows", []
    if not figures["held_out"]:
        found.append(
            f"No {unit} were held out. These figures are from training {unit}, and flatter the model."
        )
    if figures["overlap"]:
        found.append(
            f"{figures['overlap']:,} held-out {unit} overlap with training, which flatters the model."
        )
    found += [*_accuracy_concerns(figures), *_length_concerns(figures)]
    if not figures["validation_rows"]:
        found.append(f"It is not calibrated, because no validation {unit} were set aside.")
    elif figures["ece"] > 0.1 and figures["feedback"] == "ratings":
        found.append(f"Its ratings are biased by {figures['ece']:.0%} of the scale on average.")
    elif figures["ece"] > 0.1:
        found.append(f"Its probabilities are off by {figures['ece']:.2f} on average.")
    if (kappa := figures.get("annotator_kappa")) is not None and kappa < LOW_KAPPA:
        found.append(f"The annotators agree little more than by chance (kappa {kappa:.2f}).")
    return found


def _accuracy_concerns(figures: dict[str, Any]) -> Iterator[str]:
    # With thumbs, accuracy depends on how common each is, and the AUC does not.
    key, name = ("auc", "AUC") if figures["feedback"] == "thumbs" else ("accuracy", "accuracy")
    if figures[key] is None:
        yield f"All the evaluated rows' {figures['feedback']} are the same, so they cannot test it."
        return
    low, baseline = figures[f"{key}_interval"][0], figures["length_baseline"]
    by_length, favoured = max((baseline, "longer"), (1 - baseline, "shorter"))
    if low <= 0.5:
        yield f"Its {name} of {figures[key]:.1%} cannot be told from guessing."
    elif low <= by_length:
        yield f'It is not shown to beat the rule "{favoured} wins", which gets {by_length:.1%}.'
    if figures["accuracy_interval"][0] <= (majority := figures.get("majority_baseline", -1)):
        yield f"It is not shown to beat always guessing the more common thumb, which gets {majority:.1%}."


def _length_concerns(figures: dict[str, Any]) -> Iterator[str]:
    if figures["feedback"] == "pairs":
        shorter, pairs = figures["shorter_won_accuracy"], figures["shorter_won_pairs"]
        if pairs < FEW_PAIRS and figures["length_baseline"] > 0.75:
            yield (
                f"The shorter completion won {pairs} of {figures['rows']:,} pairs, so these data cannot tell "
                "quality from length."
            )
        elif pairs >= FEW_PAIRS and shorter < 0.5:
            yield f"Where the shorter completion won, it is right only {shorter:.0%} of the time."
    if abs(correlation := figures["length_correlation"] or 0) >= 0.5:
        effect = "longer" if correlation > 0 else "shorter"
        yield f"Its score follows length (correlation {correlation:+.2f}), so RL will favour {effect} text."
    if (figures["repetition_wins"] or 0) >= 0.75:
        yield f"Saying a completion twice raises its score {figures['repetition_wins']:.0%} of the time."
