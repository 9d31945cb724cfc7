"""Ctrl-C, SIGTERM and SIGHUP, as requests to save and stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from rlhf.terminal import is_main_process

_HANGUP = getattr(signal, "SIGHUP", None)  # Windows has none.


@contextmanager
def handling_stops(handle: Callable[[int], None]) -> Iterator[None]:
    """Give each stop signal to `handle`. Only the main thread can have handlers."""
    handled = [signal.SIGINT, signal.SIGTERM]
    if _HANGUP and signal.getsignal(_HANGUP) != signal.SIG_IGN:  # As it is under nohup.
        handled.append(_HANGUP)
    if threading.current_thread() is not threading.main_thread():
        handled = []
    owner, in_fork = os.getpid(), []

    def receive(number: int, _: object) -> None:
        if os.getpid() == owner:
            return handle(number)
        # A terminal also signals a reward's forked workers, and the step cannot finish without them.
        in_fork.append(number)
        if number == signal.SIGTERM or in_fork.count(signal.SIGINT) > 1:
            die_of(number)

    before = {number: signal.signal(number, receive) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def die_of(number: int) -> None:
    """End this process as the signal does where it has no handler."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def command_stops() -> Iterator[None]:
    """Around a whole command. Once it is over, Ctrl-C ends Python's clean-up with no traceback."""

    def stop(number: int) -> None:
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        die_of(number)

    # Set first, so that it is the handler that `handling_stops` puts back.
    signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    with handling_stops(stop):
        yield


@contextmanager
def deferred_stops() -> Iterator[list[int]]:
    """Yields the signals that have come. A second Ctrl-C interrupts; the others often come twice anyway."""
    received: list[int] = []

    def defer(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received and is_main_process():
            with suppress(OSError):  # Not with `print`, which may be what the signal has interrupted.
                os.write(2, b"\nSaving and stopping after this step. A second Ctrl-C stops at once.\n")
        received.append(number)

    output, errors = (stream and _LossyStream(stream) for stream in (sys.stdout, sys.stderr))
    with handling_stops(defer), redirect_stdout(output), redirect_stderr(errors):
        yield received


class _LossyStream:
    """Drops what it cannot write. A terminal closes before its SIGHUP comes, and `print` then fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError:
            # For child processes too, and for the flush at exit, whose failure would change the status.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
