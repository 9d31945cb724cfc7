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
    """A reply passes at a reward of `passing`. By default it passes a reward that is always 0 or 1."""
    sides = {name: side for name, side in (("before", before), ("after", after)) if side is not None}
    key, mark = ("reward", passing) if passing is not None else (_binary_reward(list(sides.values())), 1)
    by_prompt = {name: _by_prompt(side, key, mark) for name, side in sides.items()}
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
    samples = rewards.shape[1]
    ranked = np.take_along_axis(values, np.argsort(rewards, axis=1, kind="stable"), axis=1)
    picked = ranked @ (comb(np.arange(samples), n - 1) / comb(samples, n))
    return np.where(np.isnan(rewards).any(axis=1), np.nan, picked)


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


def _by_prompt(side: Side, passed_by: str | None, mark: float) -> dict[str, np.ndarray]:
    figures = {name: _row_means(cells) for name, cells in side.items()}
    if passed_by in side:
        rewards = side[passed_by]
        for k in _doublings(rewards.shape[1]):
            figures[f"pass@{k}"] = np.where(np.isnan(figures[passed_by]), np.nan, pass_at(rewards >= mark, k))
    return figures


def _binary_reward(sides: list[Side]) -> str | None:
    def is_binary(name: str) -> bool:
        cells = np.concatenate([side[name] for side in sides])
        return bool(np.isin(known := cells[~np.isnan(cells)], (0, 1)).all()) and len(known) > 0

    return next((name for name in sides[0] if name.startswith(SCORERS) and is_binary(name)), None)


def _intervals(figures: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: found for name, values in figures.items() if (found := interval(values))}


def _row_means(cells: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(cells).mean(axis=1).filled(np.nan)


def _doublings(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})
