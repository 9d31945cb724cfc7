"""Intervals and tests over independent results, such as seeds or prompts."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

LEVEL = 0.05
# With fewer, a bootstrap's interval is far too narrow.
SEEDS_TO_BOOTSTRAP = 10
BySeed = Mapping[int, float]


class Interval(TypedDict):
    """At 95%. A single value has no ends."""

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
    return stats.t.ppf(1 - LEVEL / 2, len(values) - 1) * values.std(axis=0, ddof=1) / np.sqrt(len(values))


def interquartile_mean(values: Sequence[float]) -> Interval | None:
    """With a bootstrap interval (Agarwal et al. 2021), if there are enough values for one."""
    if len(values) < SEEDS_TO_BOOTSTRAP:
        return None

    def middle(sample: ArrayLike, axis: int = 0) -> Any:
        return stats.trim_mean(sample, 0.25, axis)

    found = stats.bootstrap((values,), middle, n_resamples=2000, method="percentile", random_state=0)
    low, high = map(float, found.confidence_interval)
    return Interval(mean=float(middle(values)), low=low, high=high)


def pair_tests(
    results: Mapping[str, Mapping[str, BySeed]], yardsticks: Mapping[str, object] | None = None
) -> list[dict[str, Any]]:
    """`results[measure][variant][seed]` → a test for each measure and each pair with the same yardstick.

    Holm's correction covers all of them at once. So among equal variants, the chance that any test names a
    winner is at most `LEVEL`.
    """
    from statsmodels.stats.multitest import multipletests

    @cache
    def grain(measure: str) -> float:
        return _grain([value for own in results[measure].values() for value in own.values()])

    tests: list[dict[str, Any]] = [
        {"measure": measure, "first": first, "second": second}
        | _test(by_variant[first], by_variant[second], grain(measure))
        for measure, by_variant in results.items()
        for first, second in combinations([name for name, own in by_variant.items() if len(own) > 1], 2)
        if yardsticks is None or yardsticks[first] == yardsticks[second]
    ]
    corrected = multipletests([test["p"] for test in tests], method="holm")[1] if tests else []
    for test, p in zip(tests, corrected, strict=True):
        ahead = test["first"] if test["difference"] > 0 else test["second"]
        test |= {"corrected_p": float(p), "winner": ahead if p < LEVEL else None}
    return tests


def _test(first: BySeed, second: BySeed, grain: float) -> dict[str, Any]:
    """Paired if both have the same seeds, and Welch's test if not.

    Scores such as a pass rate come in steps of `grain`, so a few seeds can agree exactly by chance. No spread
    is taken to be less than that of rounding to those steps.
    """
    paired = first.keys() == second.keys()
    ours, theirs = (np.array([side[seed] for seed in sorted(side)]) for side in (first, second))
    difference = float(ours.mean() - theirs.mean())
    if grain == 0:  # As when all have reached a task's ceiling.
        p = 1.0
    elif paired:
        leads = ours - theirs
        spread = max(leads.std(ddof=1), min(grain, _grain(leads) or grain) / math.sqrt(6))
        p = 2 * stats.t.sf(abs(difference) / spread * math.sqrt(len(leads)), len(leads) - 1)
    else:
        sides = [
            (own.mean(), max(own.std(ddof=1), grain / math.sqrt(12)), len(own)) for own in (ours, theirs)
        ]
        p = stats.ttest_ind_from_stats(*sides[0], *sides[1], equal_var=False).pvalue
    return {"difference": difference, "paired": paired, "p": float(p)}


def _grain(values: ArrayLike) -> float:
    """The smallest real gap between two of them, or 0."""
    gaps = np.diff(np.sort(values))
    real = gaps[gaps > 1e-9 * np.abs(values).max()]
    return float(real.min()) if len(real) else 0.0
