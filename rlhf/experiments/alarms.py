"""Signs that a policy is going wrong, in plain words. Each kind is raised once."""

import math
from collections import deque
from statistics import fmean
from typing import Any

from scipy import stats

# Completions are compared in windows of at least this many steps and samples, since one batch is noisy.
WINDOW_STEPS, WINDOW_SAMPLES = 4, 128
# Ten evaluations make about fifty pairs, so noise alone then raises the alarm in under one run of twenty.
JUDGE_LEVEL = 0.001


class Alarms:
    """Follows a policy's metrics and evaluations, and keeps the alarms that they have raised."""

    def __init__(self, batch_size: int) -> None:
        self.raised: list[dict[str, Any]] = []
        self._first: dict[str, float] = {}
        self._recent: deque[dict[str, float]] = deque(
            maxlen=max(WINDOW_STEPS, math.ceil(WINDOW_SAMPLES / batch_size))
        )
        self._peak: dict[str, Any] = {}
        """The evaluation that the judge scored highest."""

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._recent.append({key: metrics[key] for key in ("length", "repetition", "finished")})
        if len(self._recent) == self._recent.maxlen:
            now = {key: fmean(line[key] for line in self._recent) for key in self._recent[0]}
            self._first = self._first or now
            for kind, text in _degenerations(self._first, now).items():
                self._raise(kind, metrics["step"], text)

    def after_evaluation(self, step: int, figures: dict[str, Any], judged: list[float | None]) -> None:
        """`judged` has the judge's score for each evaluation prompt."""
        now, peak = {"step": step, "judged": judged, **figures}, self._peak
        if not peak or now["judge"] >= peak["judge"]:
            self._peak = now
        elif _rose(peak["reward"], now["reward"]) and _fell_clearly(peak["judged"], judged):
            self._raise(
                "judge",
                step,
                f"Since step {peak['step']:,} the reward has risen from {peak['reward']:+z.2f} to "
                f"{now['reward']:+z.2f}, while the judge has fallen from {peak['judge']:+z.2f} to "
                f"{now['judge']:+z.2f}. The policy is gaming its reward.",
            )

    def forget_peak(self) -> None:
        """When later evaluations cannot be compared with the earlier ones."""
        self._peak = {}

    def state_dict(self) -> dict[str, Any]:
        return {"raised": self.raised, "first": self._first, "recent": list(self._recent), "peak": self._peak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.raised, self._first, self._peak = state["raised"], state["first"], state["peak"]
        self._recent = deque(state["recent"], self._recent.maxlen)

    def _raise(self, kind: str, step: int, text: str) -> None:
        if all(alarm["kind"] != kind for alarm in self.raised):
            self.raised.append({"kind": kind, "step": step, "text": text})


def _degenerations(first: dict[str, float], now: dict[str, float]) -> dict[str, str]:
    """By kind, how the newest completions have degenerated since the first ones."""
    found = {}
    before, after = first["length"], now["length"]
    if abs(after - before) >= 8 and not before / 4 < after < 2 * before:
        change = "grown" if after > before else "shrunk"
        found["length"] = f"Completions have {change} from {before:.0f} to {after:.0f} tokens."
    if now["repetition"] >= first["repetition"] + 0.2:
        found["repetition"] = (
            f"Completions repeat themselves: {now['repetition']:.0%} of their text, against "
            f"{first['repetition']:.0%} at the start."
        )
    if now["finished"] <= first["finished"] - 0.3:
        found["unfinished"] = (
            f"Only {now['finished']:.0%} of completions end by themselves, against {first['finished']:.0%} "
            "at the start. The rest are truncated at generation.max_new_tokens."
        )
    return found


def _rose(before: float | None, after: float | None) -> bool:
    return before is not None and after is not None and after > before


def _fell_clearly(before: list[float | None], after: list[float | None]) -> bool:
    """By a t-test that is paired by prompt."""
    drops = [old - new for old, new in zip(before, after, strict=True) if old is not None and new is not None]
    if len(drops) < 2 or max(drops) == min(drops):
        return len(drops) > 1 and drops[0] > 0
    return bool(stats.ttest_1samp(drops, 0, alternative="greater").pvalue < JUDGE_LEVEL)
