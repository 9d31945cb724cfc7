"""`rlhf report`, and the page on one run. A page is one file with no script and no link."""

import os
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel, ValidationError

from rlhf.data.rows import Message
from rlhf.errors import UserError
from rlhf.experiments.curves import Axis, Curve, Log
from rlhf.reports.charts import Chart, Series
from rlhf.reports.metrics import DIAGNOSTICS, metric
from rlhf.reports.mistakes import quoted_mistakes
from rlhf.reports.tables import as_text, evaluation_tables, headline_rows, remarks, shortened
from rlhf.runs.disk import read_object, write_text
from rlhf.runs.folder import Run
from rlhf.terminal import printable

SHOWN_CHARACTERS = 1200
EVALUATION_SHOWN, TRAINING_SHOWN = 6, 4


def report(*runs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Write the page on a run or a comparison in its folder, or compare several runs in `report.html`."""
    folders = list(dict.fromkeys(Path(run).resolve() for run in runs))
    if not folders:
        raise UserError("Name a run to report on.")
    page = _page_of(folders)
    target = Path(output or (folders[0] if len(folders) == 1 else Path()) / "report.html")
    try:
        if target.exists() and not _is_report(target):
            raise UserError(f"{target} is not a report, so it is not replaced. Choose another --output.")
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, page)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None
    return target


def _page_of(folders: list[Path]) -> str:
    # Both build on this module.
    from rlhf.experiments.results import Comparison, ComparisonFolder
    from rlhf.reports.comparison import comparison_page

    if len(folders) > 1:
        name, comparison = f"{len(folders)} runs", Comparison.of_runs(list(map(Run, folders)))
    elif (folder := ComparisonFolder(folders[0])).exists:
        name, comparison = folder.path.name, folder.comparison()
    else:
        run = Run(folders[0])
        return run_page(run, run.summary if run.finished else None)
    return comparison_page(name, comparison, comparison.result())


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="rlhf">' in file.read(1024)


def render(template: str, **values: Any) -> str:
    """Users' and models' text is escaped, so that it stays text."""
    pages = Environment(
        loader=PackageLoader("rlhf.reports"), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    pages.filters["shown"] = _shown
    pages.globals["metric"] = metric
    return printable(pages.get_template(template).render(**values))


def _shown(dialogue: str | list[Message], keep_end: bool = False) -> str:
    text = as_text(dialogue)
    if keep_end and len(text) > SHOWN_CHARACTERS:
        return "…" + text[-SHOWN_CHARACTERS:]
    return shortened(text, SHOWN_CHARACTERS)


def run_page(run: Run, summary: dict[str, Any] | None) -> str:
    """Without a summary, the run is unfinished."""
    log = Log(run)
    summary = summary and log.qualified(summary)
    marks = _marks(log, summary or {})
    values = {
        "name": run.path.resolve().name,
        "log": log,
        "summary": summary,
        "table": summary and headline_rows(summary["eval"]["before"], summary["eval"]["after"]),
        "remarks": remarks(summary) if summary else [],
        "progress": _progress(log, marks),
        "diagnostics": [
            Chart(title, log.unit, [_training(log, key)], marks, log_scale)
            for key, title, log_scale in diagnostics(log.task)
        ],
    }
    if summary and log.task == "reward":
        return render(
            "reward.html", **values, after=summary["eval"]["after"], mistakes=quoted_mistakes(run, summary)
        )
    if result := read_object(run.path / "eval.json"):
        values |= {"evaluation": evaluation_tables(result), "evaluated_with": result["keys"]}
    return render("run.html", **values, samples=LoggedSamples(run, summary))


def diagnostics(task: str) -> Iterator[tuple[str, str, bool]]:
    """Each chart's key and title, and whether it may take a logarithmic axis."""
    for key in DIAGNOSTICS:
        if key != "loss" or task not in ("policy", "control"):  # An RL loss does not measure progress.
            shown = metric(key, task == "control")
            yield key, shown.title, shown.log_scale


def _marks(log: Log, summary: dict[str, Any]) -> list[tuple[float, str]]:
    steps = [(step, "alarm") for step in sorted({alarm["step"] for alarm in summary.get("alarms", [])})]
    if summary.get("kept_step", summary.get("steps")) != summary.get("steps"):
        steps.insert(0, (summary["kept_step"], "kept"))
    return [(log.at(step, "samples"), label) for step, label in steps]


def _training(log: Log, key: str, axis: Axis = "samples") -> Series:
    curve = log.curve(key, axis)
    return Series("training", curve.smoothed(), band=curve.spread(), dots=len(curve.x) == 1)


def _progress(log: Log, marks: list[tuple[float, str]]) -> list[Chart]:
    label = "evaluation" if log.held_out else "evaluation, on training prompts"

    def with_evaluations(training: Series, evaluated: Curve) -> list[Series]:
        return [training, *[Series(label, evaluated, 1, dots=True)] * (len(evaluated.x) > 2)]

    def score(axis: Axis) -> list[Series]:
        return with_evaluations(_training(log, log.score, axis), log.curve(log.score, axis, evaluated=True))

    def against_kl(key: str) -> Chart:
        series = with_evaluations(Series("training", log.against_kl(key, False)), log.against_kl(key, True))
        return Chart(f"{key.capitalize()} against KL", "nats from the starting model", series)

    title = log.score.capitalize()
    judged = Series(label, log.curve("judge", evaluated=True), 1, dots=True)
    keys = dict.fromkeys(key for line in log.metrics for key in line)
    parts = [key for key in keys if key.startswith("reward/") and not key.endswith(("/failed", "/refused"))]
    by_part = [
        Series(key.removeprefix("reward/"), log.curve(key).smoothed(), index)
        for index, key in enumerate(parts)
    ]
    return [
        Chart(title, log.unit, score("samples"), marks),
        Chart("Judge, which is never optimised", log.unit, [judged], marks),
        Chart(f"{title} by time", "seconds of training", score("seconds")),
        against_kl("reward"),
        against_kl("judge"),
        Chart("The reward's parts", log.unit, by_part if len(parts) > 1 else []),
    ]


class Sample(BaseModel):
    """What a page shows of a line of `samples.jsonl`."""

    step: int
    split: str
    prompt: str | list[Message]
    completion: str | list[Message]
    reward: float | None = None
    judge: float | None = None
    reference_kl: float | None = None
    tokens: list[str] = []
    token_kl: list[float | None] | None = None
    token_advantages: list[float | None] | None = None
    upgraded: bool = False
    """Whether it was sampled again, when a run of release 0.1.0 resumed with other rows or rewards."""


def _valid_lines[Line: BaseModel](run: Run, model: type[Line], holding: bytes) -> Iterator[Line]:
    for line in run.lines("samples.jsonl", holding):
        with suppress(ValidationError):
            yield model.model_validate(line)


class LoggedSamples:
    """The samples that a run logged token by token, from one pass over `samples.jsonl`."""

    def __init__(self, run: Run, summary: dict[str, Any] | None) -> None:
        first: list[Sample] = []
        last: deque[Sample] = deque(maxlen=TRAINING_SHOWN)
        found: dict[tuple[str, int], list[Sample]] = defaultdict(list)
        for sample in _valid_lines(run, Sample, b'"tokens": ['):
            if sample.split == "train":
                (first if len(first) < TRAINING_SHOWN else last).append(sample)
            else:
                found[sample.split, sample.step].append(sample)
        self.training = {name: part for name, part in (("First steps", first), ("Last steps", last)) if part}

        end = summary["steps"] if summary else max((step for _, step in found), default=0)
        kept = (summary or {}).get("kept_step", end)
        again = [sample for sample in found["eval", 0] if sample.upgraded]
        self.before = again if again or "upgrade" in (summary or {}) else found["eval", 0]
        self.after = found["eval", end] if summary else []
        columns = {"before": self.before, "after" if kept == end else f"kept, step {kept:,}": self.after}
        latest = {f"step {end:,}": found["checkup", end]} if end and (kept != end or not summary) else {}
        self.validation: list[dict[str, Sample]] = []
        """Only a run that sets prompts aside to pick its model evaluates them at step 0."""
        if not found["checkup", 0]:
            columns |= latest
        elif latest:
            self.validation = side_by_side({"before": found["checkup", 0]} | latest, EVALUATION_SHOWN)
        self.evaluation = side_by_side(columns, EVALUATION_SHOWN)


def side_by_side(columns: dict[str, list[Sample]], limit: int) -> list[dict[str, Sample]]:
    """For each of the first prompts, the completions to it by heading."""
    rows: dict[str, dict[str, Sample]] = defaultdict(dict)
    for heading, samples in columns.items():
        for sample in samples:
            rows[repr(sample.prompt)].setdefault(heading, sample)
    return list(rows.values())[:limit]
