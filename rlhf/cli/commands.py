"""The commands that are a Python call and its printed result. Each imports its call, since torch is slow."""

import atexit
import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from rlhf.errors import RunFailed, UserError
from rlhf.recipe.loading import load_recipe, shipped_recipes
from rlhf.recipe.overrides import parse_flags, parse_value
from rlhf.recipe.yaml_text import to_yaml
from rlhf.terminal import note, print_json, printable

if TYPE_CHECKING:
    from rlhf.runs.folder import Run


def run_train(
    recipe: str,
    print_config: bool,
    dry_run: bool,
    gpu: int | None,
    start_from: str | None,
    accept_changes: bool,
    flags: list[str],
) -> None:
    if gpu and not dry_run:
        raise UserError("--gpu only plans, so it needs --dry_run.")
    loaded = load_recipe(recipe, parse_flags(flags) | ({"start_from": start_from} if start_from else {}))
    if print_config:
        print(to_yaml(loaded.model_dump(mode="json")), end="")
        return

    from rlhf import pipeline
    from rlhf.parallel.process_group import leave

    if dry_run:
        pipeline.dry_run(loaded, accept_changes, gpu)
    else:
        pipeline.train(loaded, accept_changes=accept_changes)
        leave()


def run_recipes() -> None:
    recipes = shipped_recipes()
    width = max(map(len, recipes))
    for name, recipe in recipes.items():
        purpose, hardware = recipe.header()
        print(f"{name:<{width}}  {purpose} [{hardware}]")


def _finished_run(path: str) -> "Run":
    from rlhf.experiments.evaluation import find_run

    if (run := find_run(Path(path))) is None:
        raise UserError(f"{path} is not the folder of a finished run.")
    return run


def run_generate(run: str, prompt: list[str], samples: int, max_new_tokens: int | None, seed: int) -> None:
    from rlhf.experiments.evaluation import eval_recipe

    if (task := _finished_run(run).identity["task"]) in ("reward", "control"):
        hint = " Use `rlhf score` with it." if task == "reward" else ""
        raise UserError(f"{run} trained a {task} model, which writes no text.{hint}")
    recipe = eval_recipe(
        run, {"seed": seed} | ({"generation.max_new_tokens": max_new_tokens} if max_new_tokens else {})
    )

    from rlhf.experiments.generation import generate
    from rlhf.reports.tables import print_samples

    prompts = [text for text in prompt for _ in range(samples)]
    before, after = (generate(str(model), recipe, prompts) for model in (recipe.against, recipe.model))
    print_samples(before, after, whole=True)


def run_eval(run: str, data: str | None, json: bool, flags: list[str], **options: Any) -> None:
    from rlhf.experiments.evaluation import evaluate

    changes = parse_flags(flags) | _given(options)
    if json:
        with _stdout_to_stderr():
            result = evaluate(run, changes, data)
        print_json(result)
        sys.stdout.flush()
        atexit.register(os.dup2, 2, 1)  # It runs before those that the user's code has registered.
        return
    result = evaluate(run, changes, data)

    from rlhf.reports.tables import evaluation_tables, headline_rows, print_table

    if "prompts" in result:
        tables, verdicts = evaluation_tables(result)
    else:
        tables, verdicts = (
            [headline_rows(result["before"], result["after"])],
            result["after"].get("concerns", []),
        )
    for heading, *rows in tables:
        print_table(
            heading, [[cell.replace(" (", "\n(") for cell in row] for row in rows]
        )  # To fit 80 columns.
    for verdict in verdicts:
        print(f"- {verdict}")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """For whatever the user's code prints: from Python, a C library or a child process."""
    sys.stdout.flush()
    stdout, saved = sys.stdout, os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def run_compare(recipe: str, sweep: list[str], dry_run: bool, flags: list[str], **options: Any) -> None:
    from rlhf.experiments.comparison import compare

    folder = compare(recipe, parse_flags(flags), dry_run, sweep=_parse_sweeps(sweep), **_given(options))
    if dry_run:
        return

    from rlhf.reports import comparison as tables
    from rlhf.reports.tables import print_table

    result = folder.result
    shown = [tables.spending_table(result), tables.result_table(result, short=True)]
    if "gradient_variance" in result:
        shown.insert(0, tables.variance_table(result["gradient_variance"]))
    for heading, *rows in shown:
        print_table(heading, rows)
    for verdict in tables.verdicts(result):
        print(printable(f"- {verdict}"))
    note(f"The report is {folder.report}")
    if folder.failed:
        raise RunFailed(
            f"{len(folder.failed)} of {len(result['runs'])} runs failed. The same command tries them again."
        )


def _parse_sweeps(sweeps: list[str]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for sweep in sweeps:
        key, _, text = sweep.removeprefix("--").partition("=")
        if not (key and (values := _split(text))):
            raise UserError(f"Cannot read --sweep {sweep}. Write it as in --sweep optimizer.lr=1e-5,3e-5.")
        found.setdefault(key, []).extend(parse_value(key, value) for value in values)
    return found


def _split(text: str) -> list[str]:
    """As the items of a YAML list, so that a value may be a list or a mapping."""
    source = f"[{text}]"
    try:
        listed: Any = yaml.compose(source, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return []
    return [
        item.value if isinstance(item.value, str) else source[item.start_mark.index : item.end_mark.index]
        for item in listed.value
    ]


def run_report(runs: list[str], output: str | None) -> None:
    from rlhf.reports.pages import report

    note(f"The report is {report(*runs, output=output)}")


def run_push(run: str, repository: str, public: bool) -> None:
    from rlhf.experiments.lineage import recipe_of
    from rlhf.runs.folder import CARD
    from rlhf.runs.model_card import remove_argument_values
    from rlhf.runs.push import push_model

    finished = _finished_run(run)
    # A finished stage of format 1 gains "code" when it accepts a change, and keeps its card.
    if ("code" not in finished.identity or finished.accepted_changes) and (finished.model / CARD).exists():
        remove_argument_values(finished.model / CARD, recipe_of(finished))
    note(f"The model is at {push_model(finished.model, repository, public)}")
