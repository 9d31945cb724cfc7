"""Progress: one live line in a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlhf.reports.metrics import PROGRESS, describe
from rlhf.terminal import SECONDS_BETWEEN_PLAIN_LINES, is_main_process, note


class _Status:
    """Speed and time left come from the last few steps."""

    def __init__(self, done: int, steps: int) -> None:
        self._steps = steps
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._step = done
        self._return: float | None = None

    def __call__(self, metrics: dict[str, Any]) -> str:
        self._recent.append(metrics | {"advance": metrics["step"] - self._step})
        self._step = metrics["step"]
        seconds = sum(line["seconds"] for line in self._recent)
        speed = max(sum(line["advance"] for line in self._recent), 1) / seconds
        if metrics.get("return") is not None:  # An episode can outlast many lines.
            self._return = metrics["return"]
        is_rl = "reward" in metrics or "return" in metrics
        figures = describe(metrics | {"return": self._return}, PROGRESS if is_rl else ("loss", *PROGRESS))
        parts = [f"step {self._step}/{self._steps}", *filter(None, [figures])]
        if "tokens" in metrics:
            parts.append(f"{sum(line['tokens'] for line in self._recent) / seconds:,.0f} tok/s")
        else:
            parts.append(f"{speed:,.0f} steps/s")
        parts.append(f"{timedelta(seconds=round(max(self._steps - self._step, 0) / speed))} left")
        return "  ".join(parts)


@contextmanager
def progress(done: int, steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields the function to call with each step's metrics."""
    status = _Status(done, steps)
    if sys.stderr.isatty() and is_main_process():
        columns = BarColumn(bar_width=12), TextColumn("{task.description}")
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as display:
            task = display.add_task(f"step {done}/{steps}", total=steps, completed=done)
            yield lambda metrics: display.update(task, completed=metrics["step"], description=status(metrics))
        return

    last_printed = -float("inf")

    def print_line(metrics: dict[str, Any]) -> None:
        nonlocal last_printed
        line = status(metrics)
        if metrics["step"] >= steps or time.monotonic() - last_printed >= SECONDS_BETWEEN_PLAIN_LINES:
            last_printed = time.monotonic()
            note(line)

    yield print_line
