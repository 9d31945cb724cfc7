"""A comparison's result, as tables and sentences for the terminal and the page."""

import json
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Any

from rlhf.experiments.curves import SAMPLES, SCORES
from rlhf.recipe.paths import shareable
from rlhf.reports.tables import Table, listed, with_interval

Result = Mapping[str, Any]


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
    form, columns = _form(result), measure_names(result)
    if not short:
        columns |= {"interquartile_mean": "interquartile mean of the final", "reference_kl": "final KL, nats"}
    columns = {key: name for key, name in columns.items() if any(own[key] for own in result["variants"])}
    return [["variant", "runs", *columns.values()]] + [
        [
            own["variant"],
            f"{own['finished']}"
            + f", {own['seeds'] - own['finished']} failed" * (own["finished"] < own["seeds"]),
            *(with_interval(own[key], form) for key in columns),
        ]
        for own in result["variants"]
    ]


def spending_table(result: Result) -> Table:
    """Means over the finished runs."""
    names = {"samples": SAMPLES[result["task"]]} | {
        key: key for key in ("prompts", "tokens", "updates", "seconds")
    }
    names = {
        key: name for key, name in names.items() if any(key in own["spent"] for own in result["variants"])
    }
    return [["for each run", *names.values()]] + [
        [own["variant"], *(_count(own["spent"].get(key), "") for key in names)] for own in result["variants"]
    ]


def threshold_table(result: Result) -> Table:
    goal = f"to a {SCORES[result['task']]} of {result['threshold']:g}"
    return [[goal, "runs that got there", SAMPLES[result["task"]], "seconds"]] + [
        [
            own["variant"],
            f"{found['reached']} of {own['finished']}",
            _count(found["samples"]),
            _count(found["seconds"]),
        ]
        for own in result["variants"]
        if (found := own["to_threshold"])
    ]


def test_table(result: Result) -> Table:
    names = measure_names(result)
    return [["pair", "measure", "difference", "p", "corrected p", "winner"]] + [
        [
            f"{test['first']} − {test['second']}",
            names[test["measure"]],
            f"{test['difference']:+{_form(result)}}",
            *(f"{test[key]:.2g}" for key in ("p", "corrected_p")),
            test["winner"] or "cannot tell",
        ]
        for test in result["tests"]
    ]


def tuning_table(tuning: Mapping[str, Any]) -> Table:
    def shown(trial: dict[str, Any]) -> str:
        return f"{trial['lr']:g}: " + ("failed" if trial["score"] is None else f"{trial['score']:z.3g}")

    return [["variant", "learning rate", "each rate's score"]] + [
        [variant, f"{own['lr']:g}" + " (at the edge)" * own["at_edge"], "; ".join(map(shown, own["trials"]))]
        for variant, own in tuning.items()
    ]


def variance_table(points: list[dict[str, Any]]) -> Table:
    """Each variance as a share of that of raw returns."""

    def cell(point: dict[str, Any], name: str) -> str:
        own, raw = point["estimators"][name]["variance"], next(iter(point["estimators"].values()))["variance"]
        return f"{own / raw:.2g}" if raw else ""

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
        for own in variants:
            if beaten := [_other(test, own["variant"]) for test in tests if test["winner"] == own["variant"]]:
                winners_over[listed(beaten)].append(own["variant"])
        wins = [
            f"{listed(winners)} {'beat' if len(winners) > 1 else 'beats'} {beaten}"
            for beaten, winners in sorted(winners_over.items(), key=lambda pair: -len(pair[0]))
        ]
        if wins:
            rest = " The seeds cannot tell the other pairs apart." * any(not test["winner"] for test in tests)
            found.append(f"In {name}, {'; '.join(wins)}.{rest}")
        elif tests:
            found.append(f"In {name}, the seeds cannot tell any two variants apart.")
    return found + _untested(result)


def _untested(result: Result) -> list[str]:
    found, whole = [], []
    for own in result["variants"]:
        if failed := own["seeds"] - own["finished"]:
            found.append(f"{failed} of {own['seeds']} runs of {own['variant']} failed, so it is not ranked.")
        elif own["final"] and own["final"]["low"] is not None:
            whole.append(own["variant"])
    if any(own["seeds"] == 1 for own in result["variants"]):
        found.append("One seed cannot tell variants apart. Use three or more.")
    tested = {(test["first"], test["second"]) for test in result["tests"]}
    if set(combinations(whole, 2)) - tested:
        advice = " Give them one evaluation.judge." * (result["metric"] == "reward")
        found.append(f"Variants that are scored in different ways are not ranked against each other.{advice}")
    samples = [own["spent"]["samples"] for own in result["variants"] if own["spent"]]
    if samples and max(samples) > 1.2 * min(samples):
        found.append(
            f"The variants did not use equal samples: from {min(samples):,.0f} to {max(samples):,.0f}."
        )
    if early := sum(run.get("kept_step") != run.get("steps") for run in result["runs"]):
        found.append(f"In {early} runs the final model is an earlier one, which the judge scored highest.")
    return found


def _other(test: Mapping[str, Any], variant: str) -> str:
    return test["second"] if test["first"] == variant else test["first"]


def _form(result: Result) -> str:
    largest = max((abs(own["final"]["mean"]) for own in result["variants"] if own["final"]), default=0)
    return "z.0f" if largest >= 100 else "z.1f" if largest >= 10 else "z.2f" if largest >= 1 else "z.3f"


def _count(value: float | None, missing: str = "not reached") -> str:
    return missing if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
