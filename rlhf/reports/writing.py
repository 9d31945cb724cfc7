"""`rlhf report`, from Python or the command line."""

import os
from pathlib import Path

from rlhf.errors import UserError
from rlhf.recipe.overrides import varying_keys
from rlhf.runs.disk import write_text
from rlhf.runs.folder import Run
from rlhf.runs.identity import upgraded


def report(*runs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """On one run or comparison, in its folder. Several runs are compared, by default in `report.html`."""
    from rlhf.reports.pages import is_report

    folders = list(dict.fromkeys(Path(run).resolve() for run in runs))
    if not folders:
        raise UserError("Name a run to report on.")
    page = _page_of(folders[0]) if len(folders) == 1 else _comparison_of(list(map(Run, folders)))
    target = Path(output or (folders[0] if len(folders) == 1 else Path()) / "report.html")
    try:
        if target.exists() and not is_report(target):
            raise UserError(f"{target} is not a report, so it is not replaced. Choose another --output.")
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, page)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None
    return target


def _page_of(path: Path) -> str:
    from rlhf.experiments.folder import ComparisonFolder
    from rlhf.reports.comparison_page import comparison_page
    from rlhf.reports.run_page import run_page

    if (folder := ComparisonFolder(path)).exists:
        comparison = folder.comparison()
        return comparison_page(path.name, comparison, comparison.result())
    run = Run(path)
    summary = run.summary if run.finished else None
    return run_page(run, summary)


def _comparison_of(runs: list[Run]) -> str:
    """Runs that differ only in their seeds are one variant, which takes its first run's name."""
    from rlhf.experiments.results import Comparison, Entry
    from rlhf.reports.comparison_page import comparison_page

    variants: dict[str, dict[str, object]] = {}
    entries: dict[tuple[str, int], Entry] = {}
    for run, name in zip(runs, _short_names([run.path for run in runs]), strict=True):
        keys = upgraded(run.identity)
        seed = keys.pop("seed")
        label = next((label for label, own in variants.items() if own == keys), name)
        if (label, seed) in entries:
            raise UserError(
                f"{run.path} repeats {entries[label, seed].run.path}, so it is no further evidence."
            )
        variants[label], entries[label, seed] = keys, Entry(label, seed, run)
    if len(tasks := {str(own["task"]) for own in variants.values()}) > 1:
        raise UserError(f"Runs of different tasks cannot share a report: {', '.join(sorted(tasks))}.")
    comparison = Comparison(list(entries.values()), tasks.pop(), varying_keys(variants))
    return comparison_page(f"{len(runs)} runs", comparison, comparison.result())


def _short_names(paths: list[Path]) -> list[str]:
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    return [path.relative_to(shared).as_posix() for path in paths]
