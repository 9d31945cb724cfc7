"""Ctrl-C and SIGTERM, as requests to save and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rlhf.terminal import is_main_process

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling_stops(handle: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread can have handlers."""
    handled = STOPPING if threading.current_thread() is threading.main_thread() else ()
    owner = os.getpid()

    def put_back() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def receive(number: int, _: object) -> None:
        if os.getpid() == owner:
            return handle(number)
        put_back()  # A reward function's forked child must end when it is told to.
        signal.raise_signal(number)

    before = {number: signal.signal(number, receive) for number in handled}
    try:
        yield
    finally:
        put_back()


@contextmanager
def deferred_stops() -> Iterator[list[int]]:
    """Yields the signals that have come. A second Ctrl-C interrupts; SIGTERM often comes twice by itself."""
    received: list[int] = []

    def defer(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received and is_main_process():
            with suppress(OSError):  # Not with `print`, which may be what the signal has interrupted.
                os.write(2, b"\nSaving and stopping after this step. A second Ctrl-C stops at once.\n")
        received.append(number)

    with handling_stops(defer):
        yield received
