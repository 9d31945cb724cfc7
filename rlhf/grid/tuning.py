"""Picking each variant's learning rate, on seeds that the comparison does not use."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rlhf.analysis.comparison import mean_over_run
from rlhf.analysis.curves import Log
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.schema import Recipe
from rlhf.runs.folder import Run

FACTORS = (1 / 3, 1, 3)


def rates_to_try(recipe: Recipe, given: Sequence[float]) -> list[float]:
    own = vars(recipe)["optimizer"].lr
    return sorted(set(given or (float(f"{own * factor:.3g}") for factor in FACTORS)))


def at_rate(recipe: Recipe, lr: float) -> Recipe:
    return load_recipe(recipe, {"optimizer.lr": lr})


def pick_rate(trials: Mapping[float, Sequence[Run]]) -> dict[str, Any] | None:
    """The rate with the best mean score. One with a failed run cannot win, so there may be none."""
    by_rate = {lr: [_score(run) for run in runs] for lr, runs in trials.items()}
    scores = {lr: fmean(score or 0 for score in own) for lr, own in by_rate.items() if None not in own}
    if not scores:
        return None
    best = max(scores, key=scores.__getitem__)
    return {
        "lr": best,
        "at_edge": len(trials) > 1 and best in (min(trials), max(trials)),
        "trials": [{"lr": lr, "score": scores.get(lr)} for lr in trials],
    }


def _score(run: Run) -> float | None:
    """A policy pays for its KL, or else the highest rate would always win."""
    if not run.finished:
        return None
    log, after = Log(run), run.summary["eval"]["after"]
    if log.task == "control":
        return mean_over_run(log)
    if log.task == "policy" and after["reward"] is not None:
        return after["reward"] - log.identity["reference_kl"]["coefficient"] * (after["reference_kl"] or 0)
    return after[log.score]
