"""From runs to what can be said about their variants. docs/comparing.md describes the result."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np

from rlhf.experiments.curves import SCORES, Axis, Curve, Log
from rlhf.experiments.statistics import interquartile_mean, interval, pair_tests
from rlhf.recipe.paths import STAGE, shareable
from rlhf.runs.folder import Run

# The default threshold lies this far from the start toward where the best variant ends.
THRESHOLD_SHARE = 0.8
LEAST_KL = 0.1
_FOLDERS = re.compile(r"(?<![\w/:.])(?:[A-Z]:)?(?:[/\\][^\s/\\]+)+[/\\]")


@dataclass(frozen=True)
class Entry:
    variant: str
    seed: int
    run: Run
    error: str | None = None


@dataclass
class Comparison:
    entries: Sequence[Entry]
    task: str
    differences: dict[str, dict[str, Any]]
    """For each variant, its values for the keys in which any of them differ."""
    given_threshold: float | None = None
    extras: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def logs(self) -> dict[str, dict[int, Log]]:
        """Of the finished runs, by variant and seed."""
        found: dict[str, dict[int, Log]] = {variant: {} for variant in self.differences}
        for entry in self.entries:
            if entry.run.finished:
                found[entry.variant][entry.seed] = Log(entry.run)
        return found

    @cached_property
    def metric(self) -> str:
        """The judge where all runs have one, since a reward can be gamed."""
        judged = ["judge" in log.run.summary["eval"]["after"] for log in self._all_logs]
        return "judge" if judged and all(judged) else SCORES[self.task]

    @cached_property
    def uses_held_out(self) -> bool:
        """Whether the curves against KL come from evaluations, and not from training batches."""
        return self.metric == "judge" or all(len(log.evaluations) > 2 for log in self._all_logs)

    def against_kl(self, log: Log) -> Curve:
        return log.against_kl(self.metric, self.uses_held_out)

    @cached_property
    def equal_kl(self) -> float | None:
        """The highest that every run has reached, of those that have a reference and have moved from it."""
        reached = (float(curve.x.max()) for curve in map(self.against_kl, self._all_logs) if len(curve.x))
        return min((kl for kl in reached if kl >= LEAST_KL), default=None)

    @cached_property
    def threshold(self) -> float | None:
        by_variant = [[y for log in own.values() if len(y := _progress(log).y)] for own in self.logs.values()]
        if self.given_threshold is not None or not any(by_variant):
            return self.given_threshold
        start = fmean(y[0] for own in by_variant for y in own)
        best = max(fmean(y[-1] for y in own) for own in by_variant if own)
        return float(f"{start + THRESHOLD_SHARE * (best - start):.3g}")

    @cached_property
    def measures(self) -> dict[str, dict[str, dict[int, float]]]:
        """By measure, variant and seed. Higher is better."""
        ways = {"final": self._final}
        if self.equal_kl is not None:
            ways["at_equal_kl"] = self._at_equal_kl
        if self.task == "control":  # Where all reach the ceiling, this still tells who got there first.
            ways["over_the_run"] = mean_over_run
        return {
            name: {
                variant: {seed: value for seed, log in own.items() if (value := way(log)) is not None}
                for variant, own in self.logs.items()
            }
            for name, way in ways.items()
        }

    def result(self) -> dict[str, Any]:
        # Its other runs may be its luckiest, so a variant that lacks a seed's result is not tested.
        seeds = Counter(entry.variant for entry in self.entries)
        tested = {
            name: {variant: own for variant, own in by_variant.items() if len(own) == seeds[variant]}
            for name, by_variant in self.measures.items()
        }
        return {
            "task": self.task,
            "metric": self.metric,
            "threshold": self.threshold,
            "equal_kl": self.equal_kl,
            "runs": list(map(self._run_line, self.entries)),
            "variants": list(map(self._variant_line, self.differences)),
            "tests": pair_tests(tested, {variant: self._yardstick(variant) for variant in self.differences}),
            **self.extras,
        }

    @property
    def _all_logs(self) -> list[Log]:
        return [log for own in self.logs.values() for log in own.values()]

    def _yardstick(self, variant: str) -> list[Any]:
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
        return log.run.summary["eval"]["after"][self.metric]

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
        values = {name: own[entry.variant].get(entry.seed) for name, own in self.measures.items()}
        summary = entry.run.summary
        steps = {"steps": summary["steps"], "kept_step": summary.get("kept_step", summary["steps"])}
        return line | {"status": "finished", **values, **steps, "alarms": summary.get("alarms", [])}

    def _variant_line(self, variant: str) -> dict[str, Any]:
        logs = list(self.logs[variant].values())
        spent = [log.spent() for log in logs]
        finals = [log.run.summary["eval"]["after"].get("reference_kl") for log in logs]
        return {
            "variant": variant,
            "keys": shareable(self.differences[variant]),
            "seeds": sum(entry.variant == variant for entry in self.entries),
            "finished": len(logs),
            **{name: interval(list(own[variant].values())) for name, own in self.measures.items()},
            "interquartile_mean": interquartile_mean(list(self.measures["final"][variant].values())),
            "reference_kl": interval(finals),
            "spent": {
                key: fmean(own[key] for own in spent if key in own) for key in (spent[0] if spent else ())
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
    """Over the planned samples, of the return of the episodes that ended last."""
    x, y = log.curve(log.score)
    return float(np.interp(np.linspace(0, log.identity["steps"], 500), x, y).mean()) if len(x) else None
