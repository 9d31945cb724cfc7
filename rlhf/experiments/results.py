"""A comparison's result: what its runs say about their variants, and the folder that stores it."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

import numpy as np

from rlhf.errors import UserError
from rlhf.experiments.curves import Axis, Curve, Log
from rlhf.experiments.statistics import interquartile_mean, interval, pair_tests
from rlhf.recipe.overrides import varying_keys
from rlhf.recipe.paths import STAGE, shareable
from rlhf.reports.comparison import comparison_page
from rlhf.reports.metrics import TASKS
from rlhf.runs.disk import read_object, refuse_newer, refuse_occupied, to_json, write_text
from rlhf.runs.folder import Run
from rlhf.runs.identity import upgraded

FORMAT_VERSION = 1
RESULT = "comparison.json"
_EXTRAS = ("tuning", "gradient_variance", "best_of_n")
_ABOUT_ROWS = ("held_out", "picked_the_model")
# The default threshold lies this far from the start toward where the best variant ends.
THRESHOLD_SHARE = 0.8
MIN_KL = 0.1
_FOLDERS = re.compile(r"(?<![\w/:.])(?:[A-Z]:)?(?:[/\\][^\s/\\]+)+[/\\]")


@dataclass(frozen=True)
class Entry:
    """One run of a comparison, with the cause if it failed."""

    variant: str
    seed: int
    run: Run
    error: str | None = None


@dataclass
class Comparison:
    """Runs grouped into variants, with their measures and significance tests."""

    entries: Sequence[Entry]
    task: str
    differences: dict[str, dict[str, Any]]
    """For each variant, its values for the keys in which any of them differ."""
    given_threshold: float | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    """The learning-rate search and the baselines, by their keys in comparison.json."""

    @classmethod
    def of_runs(cls, runs: list[Run]) -> Self:
        """Runs that differ only in their seeds are one variant, which takes its first run's name."""
        shared = Path(os.path.commonpath([run.path.parent for run in runs]))
        variants: dict[str, dict[str, Any]] = {}
        entries: dict[tuple[str, int], Entry] = {}
        for run in runs:
            keys, name = upgraded(run.identity), run.path.relative_to(shared).as_posix()
            seed = keys.pop("seed")
            label = next((label for label, known in variants.items() if known == keys), name)
            if repeated := entries.get((label, seed)):
                raise UserError(f"{run.path} repeats {repeated.run.path}, so it is no further evidence.")
            variants[label], entries[label, seed] = keys, Entry(label, seed, run)
        if len(tasks := {keys["task"] for keys in variants.values()}) > 1:
            raise UserError(f"Runs of different tasks cannot share a report: {', '.join(sorted(tasks))}.")
        return cls(list(entries.values()), tasks.pop(), varying_keys(variants))

    @cached_property
    def logs(self) -> dict[str, dict[int, Log]]:
        """The logs of the finished runs, by variant and seed."""
        found: dict[str, dict[int, Log]] = {variant: {} for variant in self.differences}
        for entry in self.entries:
            if entry.run.finished:
                found[entry.variant][entry.seed] = Log(entry.run)
        return found

    @cached_property
    def metric(self) -> str:
        """The judge where all runs have one, since a reward can be gamed."""
        judged = ["judge" in log.summary["eval"]["after"] for log in self._all_logs]
        return "judge" if judged and all(judged) else TASKS[self.task].score

    @cached_property
    def uses_evaluations(self) -> bool:
        """Whether the curves against KL come from evaluations, and not from training batches."""
        return self.metric == "judge" or all(len(log.evaluations) > 2 for log in self._all_logs)

    def against_kl(self, log: Log) -> Curve:
        return log.against_kl(self.metric, self.uses_evaluations)

    @cached_property
    def equal_kl(self) -> float | None:
        """The highest KL that every run has reached, among runs that have moved from their reference."""
        reached = (float(curve.x.max()) for curve in map(self.against_kl, self._all_logs) if len(curve.x))
        return min((kl for kl in reached if kl >= MIN_KL), default=None)

    @cached_property
    def threshold(self) -> float | None:
        by_variant = [
            [y for log in runs.values() if len(y := _progress(log).y)] for runs in self.logs.values()
        ]
        if self.given_threshold is not None or not any(by_variant):
            return self.given_threshold
        start = fmean(y[0] for curves in by_variant for y in curves)
        best = max(fmean(y[-1] for y in curves) for curves in by_variant if curves)
        return float(f"{start + THRESHOLD_SHARE * (best - start):.3g}")

    @cached_property
    def measures(self) -> dict[str, dict[str, dict[int, float]]]:
        """By measure, variant and seed. Higher is better."""
        measures = {"final": self._final}
        if self.equal_kl is not None:
            measures["at_equal_kl"] = self._at_equal_kl
        if self.task == "control":  # Where all reach the ceiling, this still tells who got there first.
            measures["over_the_run"] = mean_over_run
        return {
            name: {
                variant: {seed: value for seed, log in runs.items() if (value := measure(log)) is not None}
                for variant, runs in self.logs.items()
            }
            for name, measure in measures.items()
        }

    def result(self) -> dict[str, Any]:
        # Its other runs may be its luckiest, so a variant that lacks a seed's result is not tested.
        seeds = Counter(entry.variant for entry in self.entries)
        tested = {
            name: {variant: runs for variant, runs in by_variant.items() if len(runs) == seeds[variant]}
            for name, by_variant in self.measures.items()
        }
        return {
            "task": self.task,
            "unit": next((log.unit for log in self._all_logs), TASKS[self.task].samples),
            "metric": self.metric,
            "threshold": self.threshold,
            "equal_kl": self.equal_kl,
            "runs": list(map(self._run_line, self.entries)),
            "variants": list(map(self._variant_line, self.differences)),
            "tests": pair_tests(tested, {variant: self._scoring(variant) for variant in self.differences}),
            **self.extras,
        }

    @property
    def _all_logs(self) -> list[Log]:
        return [log for runs in self.logs.values() for log in runs.values()]

    def _scoring(self, variant: str) -> list[Any]:
        """All that decides what a score means. Files and models count by their contents."""
        keys = next((log.identity for log in self.logs[variant].values()), {})
        scorer = keys.get("evaluation", {}).get("judge") if self.metric == "judge" else keys.get("rewards")
        stages = [stage for name, stage in keys.get("stages", {}).items() if STAGE + name in str(scorer)]
        data = keys.get("data", {})
        rows = (
            "eval",
            "eval_split",
            "max_eval_rows",
            *(() if data.get("eval") else ("train", "held_out", "split_by")),
        )
        return [
            scorer,
            stages,
            *map(data.get, rows),
            *map(keys.get, ("env", "env_args", "max_episode_steps")),
        ]

    def _final(self, log: Log) -> float | None:
        return log.summary["eval"]["after"].get(self.metric)

    def _at_equal_kl(self, log: Log) -> float | None:
        kl, scores = self.against_kl(log)
        indices = np.arange(len(kl))
        index = Curve(indices, kl).first_at(self.equal_kl or 0)
        return None if index is None else float(np.interp(index, indices, scores))

    def _run_line(self, entry: Entry) -> dict[str, Any]:
        line = {"variant": entry.variant, "seed": entry.seed, "folder": str(entry.run.path)}
        if not entry.run.finished:
            error = _FOLDERS.sub("", entry.error or "It has not finished.")
            return line | {"status": "failed", "final": None, "error": error}
        values = {name: found[entry.variant].get(entry.seed) for name, found in self.measures.items()}
        summary = self.logs[entry.variant][entry.seed].summary
        steps = {"steps": summary["steps"], "kept_step": summary.get("kept_step", summary["steps"])}
        rows = {key: value for key, value in summary["eval"]["after"].items() if key in _ABOUT_ROWS}
        return line | {"status": "finished", **values, **steps, **rows, "alarms": summary.get("alarms", [])}

    def _variant_line(self, variant: str) -> dict[str, Any]:
        logs = list(self.logs[variant].values())
        spent = [log.spent() for log in logs]
        finals = [log.summary["eval"]["after"].get("reference_kl") for log in logs]
        return {
            "variant": variant,
            "keys": shareable(self.differences[variant]),
            "seeds": sum(entry.variant == variant for entry in self.entries),
            "finished": len(logs),
            **{name: interval(list(found[variant].values())) for name, found in self.measures.items()},
            "interquartile_mean": interquartile_mean(list(self.measures["final"][variant].values())),
            "reference_kl": interval(finals),
            "spent": {
                key: fmean(run[key] for run in spent if key in run) for key in (spent[0] if spent else ())
            },
            "to_threshold": self._to_threshold(logs),
        }

    def _to_threshold(self, logs: list[Log]) -> dict[str, Any]:
        """Medians, in which a run that never got there counts as the slowest."""
        found: dict[str, Any] = {}
        axes: tuple[Axis, ...] = ("samples", "seconds")
        for axis in axes if logs and self.threshold is not None else ():
            times = np.array([_progress(log, axis).first_at(self.threshold or 0) for log in logs], float)
            middle = median(np.where(np.isnan(times), np.inf, times).tolist())
            found |= {"reached": int((~np.isnan(times)).sum()), axis: middle if middle < np.inf else None}
        return found


def _progress(log: Log, axis: Axis = "samples") -> Curve:
    return log.curve(log.score, axis).smoothed()


def mean_over_run(log: Log) -> float | None:
    """The mean training return over the planned environment steps."""
    x, y = log.curve(log.score)
    return float(np.interp(np.linspace(0, log.identity["steps"], 500), x, y).mean()) if len(x) else None


@dataclass(frozen=True)
class ComparisonFolder:
    """The folder that `rlhf compare` writes: its runs, `comparison.json` and `report.html`."""

    path: Path

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def exists(self) -> bool:
        return "rlhf_comparison" in read_object(self.path / RESULT)

    @property
    def result(self) -> dict[str, Any]:
        stored = read_object(self.path / RESULT)
        refuse_newer(self.path, stored["format_version"], FORMAT_VERSION)
        return stored

    @property
    def failed(self) -> list[dict[str, Any]]:
        return [run for run in self.result["runs"] if run["status"] == "failed"]

    def refuse_other_contents(self) -> None:
        if self.exists:
            refuse_newer(self.path, read_object(self.path / RESULT)["format_version"], FORMAT_VERSION)
        else:
            refuse_occupied(self.path, RESULT, "comparison")

    def claim(self) -> None:
        if not self.exists:
            self._write({"runs": []})

    def cached(self, name: str, identity: Any, measure: Callable[[], Any]) -> Any:
        """What `measure` gave the last time that it was called for this `identity`, or else now."""
        path, key = self.path / f"{name}.json", json.loads(to_json({"key": identity}))
        if (stored := read_object(path)).get("key") != key["key"]:
            write_text(path, to_json(stored := key | {"value": measure()}))
        return stored["value"]

    def publish(self, comparison: Comparison) -> None:
        result = comparison.result()
        for run in result["runs"]:
            run["folder"] = Path(run["folder"]).relative_to(self.path).as_posix()
        write_text(self.report, comparison_page(self.path.name, comparison, result))
        self._write(result)

    def comparison(self) -> Comparison:
        stored = self.result
        if not stored["runs"]:
            raise UserError(f"{self.path} has not finished. The command that started it resumes it.")
        entries = [
            Entry(run["variant"], run["seed"], Run(self.path / run["folder"]), run.get("error"))
            for run in stored["runs"]
        ]
        differences = {row["variant"]: row["keys"] for row in stored["variants"]}
        extras = {key: stored[key] for key in _EXTRAS if key in stored}
        return Comparison(entries, stored["task"], differences, stored["threshold"], extras)

    def _write(self, result: dict[str, Any]) -> None:
        marker = {"rlhf_comparison": True, "format_version": FORMAT_VERSION}
        write_text(self.path / RESULT, to_json(marker | result, indent=2))
