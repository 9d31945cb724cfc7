"""The figures of `rlhf eval`. A prompt is the unit: its samples are averaged before any interval is taken."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import comb

from rlhf.analysis.statistics import interval

Side = dict[str, np.ndarray]
"""One model's figures by name, each [prompts, samples]. NaN is a reply that was not scored."""
SCORERS = ("reward", "judge")


def summarise(before: Side | None, after: Side, passing: float | None) -> dict[str, Any]:
    """A reply passes at a reward of `passing`. By default, pass@k is for each score of 0 or 1."""
    sides = {name: side for name, side in (("before", before), ("after", after)) if side is not None}
    marks = (
        dict.fromkeys(_binary_scores(list(sides.values())), 1.0) if passing is None else {"reward": passing}
    )
    by_prompt = {name: _by_prompt(side, marks) for name, side in sides.items()}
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
    """[prompts] How often a new reply beats an old one, over all pairs of them. A tie is half a win."""
    wins = (np.sign(after[:, :, None] - before[:, None, :]) + 1) / 2
    return _row_means(wins.reshape(len(wins), -1))


def pass_at(passed: np.ndarray, k: int) -> np.ndarray:
    """[prompts] The chance that any of k samples passes, without bias (Chen et al. 2021)."""
    samples = passed.shape[1]
    return 1 - comb(samples - passed.sum(axis=1), k) / comb(samples, k)


def best_of_n(rewards: np.ndarray, values: np.ndarray, n: int) -> np.ndarray:
    """[prompts] The value of the best-rewarded of n samples, over all draws of n (Nakano et al. 2021)."""
    picked = np.full(len(rewards), np.nan)
    for row, is_scored in enumerate(~np.isnan(rewards + values)):
        if count := int(is_scored.sum()):
            ranked, drawn = (
                values[row, is_scored][rewards[row, is_scored].argsort(kind="stable")],
                min(n, count),
            )
            picked[row] = ranked @ comb(np.arange(count), drawn - 1) / comb(count, drawn)
    return picked


def best_of_n_curve(side: Side) -> list[dict[str, Any]]:
    """log n − (n − 1)/n bounds its KL from the model that it samples (Beirami et al. 2024)."""
    return [
        {"n": n, "kl_bound": math.log(n) - (n - 1) / n}
        | _intervals({name: best_of_n(side["reward"], side[name], n) for name in SCORERS if name in side})
        for n in _doublings(side["reward"].shape[1])
    ]


def diversity(replies: list[list[int]]) -> float:
    """The share of distinct pairs of tokens, among all those in one prompt's replies."""
    pairs = [pair for ids in replies for pair in pairwise(ids)]
    return len(set(pairs)) / len(pairs) if pairs else math.nan


def _by_prompt(side: Side, marks: dict[str, float]) -> dict[str, np.ndarray]:
    figures = {name: _row_means(cells) for name, cells in side.items()}
    for name in filter(side.__contains__, marks):
        for k in _doublings(side[name].shape[1]):
            label = f"pass@{k}" if name == "reward" else f"pass@{k} by {name}"
            figures[label] = np.where(np.isnan(figures[name]), np.nan, pass_at(side[name] >= marks[name], k))
    return figures


def _binary_scores(sides: list[Side]) -> list[str]:
    def is_binary(name: str) -> bool:
        cells = np.concatenate([side[name] for side in sides])
        return bool(np.isin(known := cells[~np.isnan(cells)], (0, 1)).all()) and len(known) > 0

    return [name for name in sides[0] if name.startswith(SCORERS) and is_binary(name)]


def _intervals(figures: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: found for name, values in figures.items() if (found := interval(values))}


def _row_means(cells: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(cells).mean(axis=1).filled(np.nan)


def _doublings(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})
