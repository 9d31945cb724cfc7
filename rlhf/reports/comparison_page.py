"""The report on a comparison."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlhf.experiments.curves import MOST_POINTS, SAMPLES, SCORES, Axis, Curve, Log
from rlhf.experiments.results import Comparison
from rlhf.experiments.statistics import half_width
from rlhf.reports import comparison_tables
from rlhf.reports.charts import Chart, Series
from rlhf.reports.pages import DIAGNOSTICS, SPAN_POWERS_OF_TEN, render
from rlhf.reports.run_page import held_out_samples

PROMPTS_SHOWN = 3


def comparison_page(name: str, comparison: Comparison, result: dict[str, Any]) -> str:
    samples, score = SAMPLES[comparison.task], SCORES[comparison.task]

    def training(key: str, axis: Axis = "samples") -> list[Series]:
        return _by_variant(comparison, lambda log: log.curve(key, axis).smoothed())

    judged = _by_variant(comparison, lambda log: log.curve("judge", held_out=True))
    progress = [
        Chart(f"Training {score}", samples, training(score)),
        Chart(f"Training {score} by time", "seconds of training", training(score, "seconds")),
        Chart("Judge, on held-out prompts", samples, judged),
        _against_kl(comparison, result.get("best_of_n", [])),
    ]
    return render(
        "comparison.html",
        name=name,
        result=result,
        tables=comparison_tables,
        differences=comparison.differences,
        progress=progress,
        diagnostics=[
            Chart(title, samples, training(key), (), key in SPAN_POWERS_OF_TEN)
            for key, title in DIAGNOSTICS.items()
        ],
        held_out=_samples(comparison),
    )


def mean_curve(curves: list[Curve]) -> tuple[Curve, np.ndarray | None]:
    """Over the span that all cover, with half the width of its t interval if there are several."""
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.linspace(start, end, MOST_POINTS if start < end else 1)
    values = np.array([np.interp(x, *curve) for curve in curves])
    return Curve(x, values.mean(axis=0)), half_width(values) if len(values) > 1 else None


def _by_variant(comparison: Comparison, curve_of: Callable[[Log], Curve]) -> list[Series]:
    found = []
    for index, (variant, logs) in enumerate(comparison.logs.items()):
        if curves := [curve for curve in map(curve_of, logs.values()) if len(curve.x)]:
            mean, band = mean_curve(curves)
            found.append(Series(variant, mean, index, band, dots=len(mean.x) == 1))
    return found


def _against_kl(comparison: Comparison, best_of_n: list[dict[str, Any]]) -> Chart:
    def while_kl_rises(log: Log) -> Curve:
        kl, scores = comparison.against_kl(log)
        is_new_high = kl == np.maximum.accumulate(kl)
        return Curve(kl[is_new_high], scores[is_new_high])

    metric, series = comparison.metric, _by_variant(comparison, while_kl_rises)
    if series and (rows := [row for row in best_of_n if metric in row]):
        curve = Curve(*np.array([(row["kl_bound"], row[metric]["mean"]) for row in rows]).T)
        series.append(Series(f"best of n, up to {rows[-1]['n']}", curve, len(comparison.logs), dots=True))
    marks = [] if comparison.equal_kl is None else [(comparison.equal_kl, "equal KL")]
    return Chart(f"{metric.capitalize()} against KL", "nats from the starting model", series, marks)


def _samples(comparison: Comparison) -> dict[str, list[dict[str, Any]]]:
    """From each variant's first seed, where it saw the same prompts as the first variant."""
    found: dict[str, list[dict[str, Any]]] = {}
    for variant, logs in comparison.logs.items():
        for log in list(logs.values())[:1]:
            columns = [own[:PROMPTS_SHOWN] for own in held_out_samples(log.run, log.run.summary).values()]
            if len(columns) > 1:
                before = found.setdefault("before", columns[0])
                if [sample["prompt"] for sample in columns[1]] == [sample["prompt"] for sample in before]:
                    found[f"after {variant}"] = columns[1]
    return found
