"""The report on one run."""

import json
from collections import deque
from typing import Any

from rlhf.experiments.curves import SAMPLES, Axis, Log
from rlhf.reports.charts import Chart, Series
from rlhf.reports.pages import DIAGNOSTICS, SPAN_POWERS_OF_TEN, render
from rlhf.reports.tables import headline_rows, remarks
from rlhf.runs.folder import Run

HELD_OUT_SHOWN, TRAINING_SHOWN = 6, 4
Sample = dict[str, Any]


def run_page(run: Run, summary: dict[str, Any] | None) -> str:
    """Without a summary, the run is unfinished."""
    log, evaluated = Log(run), run.path / "eval.json"
    marks = _marks(log, summary or {})
    values = {
        "name": run.path.resolve().name,
        "log": log,
        "summary": summary,
        "table": summary and headline_rows(summary["eval"]["before"], summary["eval"]["after"]),
        "remarks": remarks(summary) if summary else [],
        "progress": _progress(log, marks),
        "diagnostics": [
            Chart(title, SAMPLES[log.task], [_training(log, key)], marks, key in SPAN_POWERS_OF_TEN)
            for key, title in (DIAGNOSTICS | ({"loss": "Loss"} if log.score == "accuracy" else {})).items()
        ],
    }
    if summary and "mistakes" in summary:
        return render("reward.html", **values, after=summary["eval"]["after"])
    if evaluated.exists():
        from rlhf.reports.tables import evaluation_tables

        result = json.loads(evaluated.read_bytes())
        values |= {"evaluation": evaluation_tables(result), "evaluated_with": result["keys"]}
    return render(
        "run.html", **values, held_out=held_out_samples(run, summary or {}), training=_trained_on(run)
    )


def _marks(log: Log, summary: dict[str, Any]) -> list[tuple[float, str]]:
    steps = [(step, "alarm") for step in sorted({alarm["step"] for alarm in summary.get("alarms", [])})]
    if summary.get("kept_step", summary.get("steps")) != summary.get("steps"):
        steps.insert(0, (summary["kept_step"], "kept"))
    return [(log.at(step, "samples"), word) for step, word in steps]


def _training(log: Log, key: str, axis: Axis = "samples") -> Series:
    curve = log.curve(key, axis)
    return Series("training", curve.smoothed(), band=curve.spread(), dots=len(curve.x) == 1)


def _progress(log: Log, marks: list[tuple[float, str]]) -> list[Chart]:
    def both(axis: Axis) -> list[Series]:
        held_out = Series("held out", log.curve(log.score, axis, held_out=True), 1, dots=True)
        return [_training(log, log.score, axis), *[held_out] * (len(held_out.curve.x) > 2)]

    def against_kl(key: str) -> Chart:
        held_out = Series("held out", log.against_kl(key, True), 1, dots=True)
        series = [Series("training", log.against_kl(key, False)), *[held_out] * (len(held_out.curve.x) > 2)]
        return Chart(f"{key.capitalize()} against KL", "nats from the starting model", series)

    title, samples = log.score.capitalize(), SAMPLES[log.task]
    judged = Series("held out", log.curve("judge", held_out=True), 1, dots=True)
    parts = [key for key in log.metrics[0] if key.startswith("reward/")] if log.metrics else []
    by_part = [
        Series(key.removeprefix("reward/"), log.curve(key).smoothed(), index)
        for index, key in enumerate(parts)
    ]
    return [
        Chart(title, samples, both("samples"), marks),
        Chart("Judge, which is never optimised", samples, [judged], marks),
        Chart(f"{title} by time", "seconds of training", both("seconds")),
        against_kl("reward"),
        against_kl("judge"),
        Chart("The reward's parts", samples, by_part if len(parts) > 1 else []),
    ]


def held_out_samples(run: Run, summary: dict[str, Any]) -> dict[str, list[Sample]]:
    """By heading, the completions to the same few prompts."""
    found: dict[tuple[str, int], list[Sample]] = {}
    for split in ("eval", "checkup"):
        for sample in run.lines("samples.jsonl", f'"split": "{split}"'.encode()):
            if len(own := found.setdefault((split, sample["step"]), [])) < HELD_OUT_SHOWN:
                own.append(sample)
    last = summary.get("steps") or max((step for _, step in found), default=0)
    kept = summary.get("kept_step", last)
    columns = {"before": found.get(("eval", 0))}
    if summary:
        columns["after" if kept == last else f"kept, step {kept:,}"] = found.get(("eval", last))
    if kept != last or not summary:
        columns[f"step {last:,}"] = found.get(("checkup", last))
    return {heading: samples for heading, samples in columns.items() if samples}


def _trained_on(run: Run) -> dict[str, list[Sample]]:
    first: list[Sample] = []
    last: deque[Sample] = deque(maxlen=TRAINING_SHOWN)
    for sample in run.lines("samples.jsonl", b'"token_advantages": ['):
        if "token_advantages" in sample:
            (first if len(first) < TRAINING_SHOWN else last).append(sample)
    return {heading: list(own) for heading, own in (("first steps", first), ("last steps", last)) if own}
