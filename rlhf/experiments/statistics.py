"""Intervals and tests over seeds or prompts, and win rates, pass@k and best-of-n."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, pairwise
from typing import Any, TypedDict

import numpy as np
import scipy  # It loads each subpackage on first use, and `stats` is slow to load.
from numpy.typing import ArrayLike

LEVEL = 0.05
# With fewer, a bootstrap's interval is far too narrow.
SEEDS_TO_BOOTSTRAP = 10
BySeed = Mapping[int, float]

Measurements = dict[str, np.ndarray]
"""One model's figures by name, each [prompts, samples]. NaN is a completion that was not scored."""
SCORERS = ("reward", "judge")


class Interval(TypedDict):
    """A mean with its 95% interval. A single value has no ends."""

    mean: float
    low: float | None
    high: float | None


def interval(values: ArrayLike) -> Interval | None:
    """The mean with its t interval, over the values that are not NaN."""
    known = np.asarray(values, float)
    known = known[~np.isnan(known)]
    if len(known) < 2:
        return Interval(mean=float(known[0]), low=None, high=None) if len(known) else None
    mean, half = float(known.mean()), float(half_width(known))
    return Interval(mean=mean, low=mean - half, high=mean + half)


def half_width(values: np.ndarray) -> np.ndarray:
    """[results, …] → […] Half of the t interval for the mean."""
    return (
        scipy.stats.t.ppf(1 - LEVEL / 2, len(values) - 1) * values.std(axis=0, ddof=1) / np.sqrt(len(values))
    )


def interquartile_mean(values: Sequence[float]) -> Interval | None:
    """With a bootstrap interval (Agarwal et al. 2021), if there are enough values for one."""
    if len(values) < SEEDS_TO_BOOTSTRAP:
        return None

    def middle(sample: ArrayLike, axis: int = 0) -> Any:
        return scipy.stats.trim_mean(sample, 0.25, axis)

    found = scipy.stats.bootstrap((values,), middle, n_resamples=2000, method="percentile", random_state=0)
    low, high = map(float, found.confidence_interval)
    return Interval(mean=float(middle(values)), low=low, high=high)


def pair_tests(
    results: Mapping[str, Mapping[str, BySeed]], scoring: Mapping[str, object] | None = None
) -> list[dict[str, Any]]:
    """`results[measure][variant][seed]` → a test for each measure and each pair that is scored alike.

    Holm's correction covers all of them at once. So among equal variants, the chance that any test names a
    winner is at most `LEVEL`.
    """
    from statsmodels.stats.multitest import multipletests

    @cache
    def resolution(measure: str) -> float:
        return _resolution([value for runs in results[measure].values() for value in runs.values()])

    tests: list[dict[str, Any]] = [
        {"measure": measure, "first": first, "second": second}
        | _test(by_variant[first], by_variant[second], resolution(measure))
        for measure, by_variant in results.items()
        for first, second in combinations([name for name, runs in by_variant.items() if len(runs) > 1], 2)
        if scoring is None or scoring[first] == scoring[second]
    ]
    corrected = multipletests([test["p"] for test in tests], method="holm")[1] if tests else []
    for test, p in zip(tests, corrected, strict=True):
        ahead = test["first"] if test["difference"] > 0 else test["second"]
        test |= {"corrected_p": float(p), "winner": ahead if p < LEVEL else None}
    return tests


def _test(first: BySeed, second: BySeed, resolution: float) -> dict[str, Any]:
    """Paired if both have the same seeds, and Welch's test if not.

    Scores such as a pass rate come in steps of `resolution`, so a few seeds can agree exactly by chance. No
    standard deviation is taken to be below that of rounding to those steps.
    """
    paired = first.keys() == second.keys()
    ours, theirs = (np.array([side[seed] for seed in sorted(side)]) for side in (first, second))
    difference = float(ours.mean() - theirs.mean())
    if resolution == 0:  # As when all have reached a task's ceiling.
        p = 1.0
    elif paired:
        differences = ours - theirs
        spread = max(
            differences.std(ddof=1), min(resolution, _resolution(differences) or resolution) / math.sqrt(6)
        )
        p = 2 * scipy.stats.t.sf(abs(difference) / spread * math.sqrt(len(differences)), len(differences) - 1)
    else:
        sides = [
            (side.mean(), max(side.std(ddof=1), resolution / math.sqrt(12)), len(side))
            for side in (ours, theirs)
        ]
        p = scipy.stats.ttest_ind_from_stats(*sides[0], *sides[1], equal_var=False).pvalue
    return {"difference": difference, "paired": paired, "p": float(p)}


def _resolution(values: ArrayLike) -> float:
    """The smallest real gap between two of them, or 0."""
    gaps = np.diff(np.sort(values))
    real = gaps[gaps > 1e-9 * np.abs(values).max()]
    return float(real.min()) if len(real) else 0.0


def summarise(before: Measurements | None, after: Measurements, passing: float | None) -> dict[str, Any]:
    """A completion passes at a reward of `passing`. By default, pass@k is for each score of 0 or 1."""
    sides = {name: side for name, side in (("before", before), ("after", after)) if side is not None}
    thresholds = (
        dict.fromkeys(_binary_scores(list(sides.values())), 1.0) if passing is None else {"reward": passing}
    )
    by_prompt = {name: _by_prompt(side, thresholds) for name, side in sides.items()}
    found: dict[str, Any] = {name: _intervals(figures) for name, figures in by_prompt.items()}
    if before is None:
        return found
    old, new = by_prompt["before"], by_prompt["after"]
    scorers = [name for name in SCORERS if name in after]
    found["change"] = _intervals({name: new[name] - old[name] for name in old})
    found["win_rate"] = _intervals({name: win_rate(before[name], after[name]) for name in scorers})
    if "reward" in before:
        samples = before["reward"].shape[1]
        found["best_of_n"] = best_of_n_curve(before)
        found["lead_over_best_of_n"] = _intervals(
            {name: new[name] - best_of_n(before["reward"], before[name], samples) for name in scorers}
        )
    return found


def win_rate(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """[prompts] How often a new completion beats an old one, over all pairs of them. A tie is half a win."""
    wins = (np.sign(after[:, :, None] - before[:, None, :]) + 1) / 2
    return _row_means(wins.reshape(len(wins), -1))


def pass_at(passed: np.ndarray, k: int) -> np.ndarray:
    """[prompts] The chance that any of k samples passes, without bias (Chen et al. 2021)."""
    samples = passed.shape[1]
    return 1 - scipy.special.comb(samples - passed.sum(axis=1), k) / scipy.special.comb(samples, k)


def best_of_n(rewards: np.ndarray, values: np.ndarray, n: int) -> np.ndarray:
    """[prompts] The value of the best-rewarded of n samples, over all draws of n (Nakano et al. 2021)."""
    picked = np.full(len(rewards), np.nan)
    for row, is_scored in enumerate(~np.isnan(rewards + values)):
        if count := int(is_scored.sum()):
            ranked, drawn = (
                values[row, is_scored][rewards[row, is_scored].argsort(kind="stable")],
                min(n, count),
            )
            picked[row] = (
                ranked @ scipy.special.comb(np.arange(count), drawn - 1) / scipy.special.comb(count, drawn)
            )
    return picked


def best_of_n_curve(side: Measurements) -> list[dict[str, Any]]:
    """log n − (n − 1)/n bounds its KL from the model that it samples (Beirami et al. 2024)."""
    return [
        {"n": n, "kl_bound": math.log(n) - (n - 1) / n}
        | _intervals({name: best_of_n(side["reward"], side[name], n) for name in SCORERS if name in side})
        for n in _doublings(side["reward"].shape[1])
    ]


def diversity(completions: list[list[int]]) -> float:
    """The share of distinct token bigrams in one prompt's completions."""
    pairs = [pair for ids in completions for pair in pairwise(ids)]
    return len(set(pairs)) / len(pairs) if pairs else math.nan


def _by_prompt(side: Measurements, thresholds: dict[str, float]) -> dict[str, np.ndarray]:
    figures = {name: _row_means(values) for name, values in side.items()}
    for name in filter(side.__contains__, thresholds):
        for k in _doublings(side[name].shape[1]):
            label = f"pass@{k}" if name == "reward" else f"pass@{k} by {name}"
            figures[label] = np.where(
                np.isnan(figures[name]), np.nan, pass_at(side[name] >= thresholds[name], k)
            )
    return figures


def _binary_scores(sides: list[Measurements]) -> list[str]:
    def is_binary(name: str) -> bool:
        values = np.concatenate([side[name] for side in sides])
        return bool(np.isin(known := values[~np.isnan(values)], (0, 1)).all()) and len(known) > 0

    return [name for name in sides[0] if name.startswith(SCORERS) and is_binary(name)]


def _intervals(figures: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: found for name, values in figures.items() if (found := interval(values))}


def _row_means(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(axis=1).filled(np.nan)


def _doublings(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})
