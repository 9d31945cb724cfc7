"""A comparison's page, and the tables and sentences that the page shares with the terminal."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from rlhf.experiments.curves import MAX_POINTS, Axis, Curve, Log
from rlhf.experiments.statistics import half_width
from rlhf.recipe.paths import shareable
from rlhf.reports.charts import Chart, Series
from rlhf.reports.metrics import TASKS
from rlhf.reports.pages import LoggedSamples, Sample, diagnostics, render, side_by_side
from rlhf.reports.tables import Table, listed, with_interval

if TYPE_CHECKING:
    from rlhf.experiments.results import Comparison

PROMPTS_SHOWN = 3
Result = Mapping[str, Any]


def comparison_page(name: str, comparison: "Comparison", result: Result) -> str:
    score, unit = TASKS[comparison.task].score, result["unit"]

    def training(key: str, axis: Axis = "samples") -> list[Series]:
        return _by_variant(comparison, lambda log: log.curve(key, axis).smoothed())

    judged = _by_variant(comparison, lambda log: log.curve("judge", evaluated=True))
    progress = [
        Chart(f"Training {score}", unit, training(score)),
        Chart(f"Training {score} by time", "seconds of training", training(score, "seconds")),
        Chart("Judge, which is never optimised", unit, judged),
        _against_kl(comparison, result.get("best_of_n", [])),
    ]
    tables = {
        "result": result_table(result),
        "threshold": threshold_table(result),
        "spending": spending_table(result),
        "variance": "gradient_variance" in result and variance_table(result["gradient_variance"]),
        "differences": difference_table(comparison.differences),
        "tuning": tuning_table(result.get("tuning", {})),
        "tests": significance_table(result),
    }
    return render(
        "comparison.html",
        name=name,
        result=result,
        verdicts=verdicts(result),
        tables=tables,
        progress=progress,
        diagnostics=[
            Chart(title, unit, training(key), (), log_scale)
            for key, title, log_scale in diagnostics(comparison.task)
        ],
        samples=_samples(comparison),
    )


def mean_curve(curves: list[Curve]) -> tuple[Curve, np.ndarray | None]:
    """Over the span that all cover, with half the width of its t interval if there are several."""
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.linspace(start, end, MAX_POINTS if start < end else 1)
    values = np.array([np.interp(x, *curve) for curve in curves])
    return Curve(x, values.mean(axis=0)), half_width(values) if len(values) > 1 else None


def _by_variant(comparison: "Comparison", curve_of: Callable[[Log], Curve]) -> list[Series]:
    found = []
    for index, (variant, logs) in enumerate(comparison.logs.items()):
        if curves := [curve for curve in map(curve_of, logs.values()) if len(curve.x)]:
            mean, band = mean_curve(curves)
            found.append(Series(variant, mean, index, band, dots=len(mean.x) == 1))
    return found


def _against_kl(comparison: "Comparison", best_of_n: list[dict[str, Any]]) -> Chart:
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


def _samples(comparison: "Comparison") -> list[dict[str, Sample]]:
    """From each variant's first seed."""
    columns: dict[str, list[Sample]] = {}
    for variant, logs in comparison.logs.items():
        for log in list(logs.values())[:1]:
            logged = LoggedSamples(log.run, log.summary)
            columns.setdefault("before", logged.before)
            columns[f"after {variant}"] = logged.after
    return side_by_side(columns, PROMPTS_SHOWN)


def difference_table(differences: Mapping[str, Mapping[str, Any]]) -> Table:
    """A row for each variant, with the keys that not all share."""

    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    return [["variant", "its keys, where variants differ"]] + [
        [variant, ", ".join(f"{key}={shown(value)}" for key, value in keys.items()) or "none"]
        for variant, keys in zip(differences, map(shareable, differences.values()), strict=True)
    ]


def measure_names(result: Result) -> dict[str, str]:
    metric = "judged score" if result["metric"] == "judge" else result["metric"]
    names = {
        "final": f"final {metric}",
        "at_equal_kl": f"{metric} at {result['equal_kl'] or 0:.2g} nats",
        "over_the_run": "mean return over the run",
    }
    return {key: name for key, name in names.items() if key in result["variants"][0]}


def result_table(result: Result, short: bool = False) -> Table:
    spec, columns = _spec(result), measure_names(result)
    if not short:
        columns |= {"interquartile_mean": "interquartile mean of the final", "reference_kl": "final KL, nats"}
    columns = {key: name for key, name in columns.items() if any(row[key] for row in result["variants"])}
    return [["variant", "runs", *columns.values()]] + [
        [
            row["variant"],
            f"{row['finished']}"
            + f", {row['seeds'] - row['finished']} failed" * (row["finished"] < row["seeds"]),
            *(with_interval(row[key], spec) for key in columns),
        ]
        for row in result["variants"]
    ]


def spending_table(result: Result) -> Table:
    """Means over the finished runs."""
    names = {"samples": result["unit"]} | {key: key for key in ("prompts", "tokens", "updates", "seconds")}
    names = {
        key: name for key, name in names.items() if any(key in row["spent"] for row in result["variants"])
    }
    return [["for each run", *names.values()]] + [
        [row["variant"], *(_count(row["spent"].get(key), "") for key in names)] for row in result["variants"]
    ]


def threshold_table(result: Result) -> Table:
    goal = f"to a {TASKS[result['task']].score} of {result['threshold']:g}"
    return [[goal, "runs that got there", result["unit"], "seconds"]] + [
        [
            row["variant"],
            f"{found['reached']} of {row['finished']}",
            _count(found["samples"]),
            _count(found["seconds"]),
        ]
        for row in result["variants"]
        if (found := row["to_threshold"])
    ]


def significance_table(result: Result) -> Table:
    names = measure_names(result)
    return [["pair", "measure", "difference", "p", "corrected p", "winner"]] + [
        [
            f"{test['first']} − {test['second']}",
            names[test["measure"]],
            f"{test['difference']:+{_spec(result)}}",
            *(f"{test[key]:.2g}" for key in ("p", "corrected_p")),
            test["winner"] or "cannot tell",
        ]
        for test in result["tests"]
    ]


def tuning_table(tuning: Mapping[str, Any]) -> Table:
    def shown(trial: dict[str, Any]) -> str:
        return f"{trial['lr']:g}: " + ("failed" if trial["score"] is None else f"{trial['score']:z.3g}")

    return [["variant", "learning rate", "each rate's score"]] + [
        [variant, f"{row['lr']:g}" + " (at the edge)" * row["at_edge"], "; ".join(map(shown, row["trials"]))]
        for variant, row in tuning.items()
    ]


def variance_table(points: list[dict[str, Any]]) -> Table:
    """Each variance as a share of that of raw returns."""

    def cell(point: dict[str, Any], name: str) -> str:
        raw = next(iter(point["estimators"].values()))["variance"]
        return f"{point['estimators'][name]['variance'] / raw:.2g}" if raw else ""

    return [
        ["gradient variance", *(f"step {point['step']:,}" for point in points)],
        *([name, *(cell(point, name) for point in points)] for name in points[0]["estimators"]),
        ["(actions in an episode)", *(f"{point['length']:.0f}" for point in points)],
    ]


def verdicts(result: Result) -> list[str]:
    found, variants = [], result["variants"]
    for measure, name in measure_names(result).items():
        tests = [test for test in result["tests"] if test["measure"] == measure]
        winners_over: dict[str, list[str]] = defaultdict(list)
        for row in variants:
            if beaten := [_other(test, row["variant"]) for test in tests if test["winner"] == row["variant"]]:
                winners_over[listed(beaten)].append(row["variant"])
        wins = [
            f"{listed(winners)} {'beat' if len(winners) > 1 else 'beats'} {beaten}"
            for beaten, winners in sorted(winners_over.items(), key=lambda pair: -len(pair[0]))
        ]
        if wins:
            rest = " The seeds cannot tell the other pairs apart." * any(not test["winner"] for test in tests)
            found.append(f"In {name}, {'; '.join(wins)}.{rest}")
        elif tests:
            found.append(f"In {name}, the seeds cannot tell any two variants apart.")
    return found + _caveats(result)


def _caveats(result: Result) -> list[str]:
    found, complete = [], []
    for row in result["variants"]:
        if failed := row["seeds"] - row["finished"]:
            found.append(f"{failed} of {row['seeds']} runs of {row['variant']} failed, so it is not ranked.")
        elif row["final"] and row["final"]["low"] is not None:
            complete.append(row["variant"])
    if any(row["seeds"] == 1 for row in result["variants"]):
        found.append("One seed cannot tell variants apart. Use three or more.")
    tested = {(test["first"], test["second"]) for test in result["tests"]}
    if set(combinations(complete, 2)) - tested:
        advice = " Give them one evaluation.judge." * (result["metric"] == "reward")
        found.append(f"Variants that are scored in different ways are not ranked against each other.{advice}")
    samples = [row["spent"]["samples"] for row in result["variants"] if row["spent"]]
    if samples and max(samples) > 1.2 * min(samples):
        found.append(
            f"The variants did not use equal samples: from {min(samples):,.0f} to {max(samples):,.0f}."
        )
    if early := sum(run.get("kept_step") != run.get("steps") for run in result["runs"]):
        found.append(f"In {early} runs the final model is an earlier one, which the judge scored highest.")
    if trained := sum(not run.get("held_out", True) for run in result["runs"]):
        found.append(f"In {trained} runs no rows were held out, so their scores are from training rows.")
    if picked := sum(run.get("picked_the_model", False) for run in result["runs"]):
        found.append(f"In {picked} runs the judge picked the model on the prompts that score it.")
    return found


def _other(test: Mapping[str, Any], variant: str) -> str:
    return test["second"] if test["first"] == variant else test["first"]


def _spec(result: Result) -> str:
    largest = max((abs(row["final"]["mean"]) for row in result["variants"] if row["final"]), default=0)
    return "z.0f" if largest >= 100 else "z.1f" if largest >= 10 else "z.2f" if largest >= 1 else "z.3f"


def _count(value: float | None, missing: str = "not reached") -> str:
    return missing if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
