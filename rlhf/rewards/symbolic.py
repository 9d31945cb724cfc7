"""math-verify within a time limit, in a worker process.

Its own limit needs the main thread, takes the timer that reward functions are limited by, and cannot stop
arithmetic in C. The worker runs this file as a script, so it imports nothing from the package.
"""

import faulthandler
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

CPU_SECONDS = 0.8
"""For one comparison. CPU time, so that a busy machine gives the same rewards."""
KILL_SECONDS = 30
"""By the clock, for a comparison that the first limit does not stop."""
MEMORY_BYTES = 2 << 30
LARGEST_EXPONENT = 10**5
RELATIVE_TOLERANCE = 1e-4


@lru_cache(maxsize=4096)
def are_equal(gold: str, answer: str) -> bool:
    """Whether two LaTeX expressions are equal. False if that takes too long to tell."""
    return _worker_of(os.getpid()).compare(gold, answer)


class _Worker:
    """Starts on first use, and ends when this process does and so closes its input."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def compare(self, gold: str, answer: str) -> bool:
        with self._lock:
            verdict = ""
            try:
                verdict = self._ask(json.dumps([gold, answer]))
            finally:
                if not verdict:  # It died or we were interrupted, and no later call may read this verdict.
                    self._stop()
            return verdict == "True\n"

    def _ask(self, request: str) -> str:
        is_new = self._process is None or self._process.poll() is not None
        if self._process is None or is_new:
            command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
            # In a session of its own, Ctrl-C does not reach it while the run finishes its step.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
            )
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        if is_new and not process.stdout.readline():
            raise RuntimeError(f"math-verify did not start: {process.stderr.read()[-300:]}")
        print(request, file=process.stdin, flush=True)
        return process.stdout.readline()

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(OSError), self._process as process:
                process.kill()
        self._process = None


@cache
def _worker_of(pid: int) -> _Worker:
    """A forked child must not share its parent's pipes."""
    return _Worker()


class _OutOfTime(BaseException):
    """Not an Exception, which math-verify would swallow."""


def _compare(gold: str, answer: str) -> bool:
    from math_verify import LatexExtractionConfig, verify
    from math_verify import parse as parse_latex

    config = LatexExtractionConfig(boxed_match_priority=0)
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))

    def parse(latex: str) -> list[Any]:
        return parse_latex(f"$\\boxed{{{latex}}}$", [config], "first_match", "first_match", None)

    right, given = map(parse, _with_distinct_letters(gold, answer))
    if not right or not given or (_is_too_large(given[0]) and not _is_too_large(right[0])):
        return False
    return verify(right, given, timeout_seconds=None) and not _differ_in_size(right[0], given[0])


def _with_distinct_letters(*sides: str) -> list[str]:
    """math-verify ignores case, so where both r and R occur, R gets an index."""
    single = re.compile(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z_])")
    letters = set(single.findall(" ".join(sides)))
    has_both = any(set(single.findall(side)) >= {own, own.swapcase()} for side in sides for own in letters)
    return [
        single.sub(lambda own: f"{own[0]}_{{0}}" if has_both and own[0].isupper() else own[0], side)
        for side in sides
    ]


def _is_too_large(expression: Any) -> bool:
    """Whether it has a power or a factorial that would use up the time limit."""
    from sympy import Pow, factorial, postorder_traversal  # type: ignore[import-untyped]

    sizes = (node.args[-1] for node in postorder_traversal(expression) if isinstance(node, Pow | factorial))
    return any(size.is_number and abs(size.evalf(5)) > LARGEST_EXPONENT for size in sizes)


def _differ_in_size(gold: Any, answer: Any) -> bool:
    """math-verify rounds to six decimals, which makes all tiny numbers equal."""
    with suppress(AttributeError, TypeError, OverflowError):  # One is no number.
        small, large = sorted(abs(complex(side.doit())) for side in (gold, answer))
        return large < 0.01 and large - small > RELATIVE_TOLERANCE * large
    return False


def _serve() -> None:
    """One line of `True` or `False` for each line of JSON with two expressions."""
    logging.disable()
    _compare(
        r"\frac{\sqrt{2}}{2}x^2+(x-1)(x+1)", r"\sin(\pi x)-1.5"
    )  # Imports and caches, outside the limit.
    verdicts = os.fdopen(os.dup(1), "w", buffering=1)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", file=verdicts)
    for request in sys.stdin:
        faulthandler.dump_traceback_later(KILL_SECONDS, exit=True)
        try:
            _limit_cpu(CPU_SECONDS)
            verdict = _compare(*json.loads(request))
            _limit_cpu(0)
        except (Exception, _OutOfTime):
            _limit_cpu(0)
            verdict = False
        faulthandler.cancel_dump_traceback_later()
        print(bool(verdict), file=verdicts)


def _limit_cpu(seconds: float) -> None:
    def interrupt(*_: object) -> None:
        raise _OutOfTime

    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, interrupt)
        signal.setitimer(signal.ITIMER_PROF, seconds, seconds / 10)


if __name__ == "__main__":
    _serve()
