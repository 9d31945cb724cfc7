"""Messages to the user. They go to stderr, so that stdout holds only results."""

import io
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, redirect_stderr, suppress
from operator import length_hint
from typing import Any

# Escape sequences and direction overrides would let a model's text rewrite the screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON = json.JSONEncoder(ensure_ascii=False, default=str)
QUIET_SECONDS = 2
SECONDS_BETWEEN_PLAIN_LINES = 5


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(text: str, on_any_process: bool = False) -> None:
    """Only the first process speaks, unless this one alone knows what happened."""
    if is_main_process() or on_any_process:
        prefix = "" if is_main_process() else f"Process {os.environ['RANK']}: "
        with suppress(OSError):  # A reader that has gone, as `tee` has after Ctrl-C, must not cost the run.
            print(prefix + printable(text), file=sys.stderr, flush=True)


def silenced() -> AbstractContextManager[object]:
    """For work whose notes have been printed once already."""
    return redirect_stderr(io.StringIO())


def print_json(line: dict[str, Any]) -> None:
    print(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", _JSON.encode(line)))


def counting[T](items: Iterable[T], activity: str) -> Iterator[T]:
    """`items`, with their progress on stderr once they have taken a while."""
    total, rest, done = length_hint(items) or None, iter(items), 0
    due = time.monotonic() + QUIET_SECONDS
    for done, item in enumerate(rest, start=1):
        yield item
        if time.monotonic() >= due:
            if sys.stderr.isatty() and is_main_process():
                yield from _with_bar(rest, activity, done, total)
                return
            note(f"{activity}: {done:,}" + (f" of {total:,}" if total else ""))
            due = time.monotonic() + SECONDS_BETWEEN_PLAIN_LINES


def _with_bar[T](items: Iterable[T], activity: str, done: int, total: int | None) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn(activity), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total, completed=done)
