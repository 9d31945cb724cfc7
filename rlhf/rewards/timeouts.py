"""Calling a user's function so that it cannot hang the run."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

REPEAT_SECONDS = 1


class _Overdue(BaseException):
    """Not an Exception, so that the user's `except Exception` lets it through."""


def call_within(function: Callable[[], Any], seconds: float | None) -> Any:
    """Its result, or TimeoutError.

    A signal lets the function stay on the main thread, and can stop even a regular expression. Where there
    are no signals, it runs on a thread that is abandoned.
    """
    if seconds is None:
        return function()
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return _wait(_in_thread(function), seconds)
    caller, returned = threading.get_ident(), threading.Event()

    def interrupt(*_: Any) -> None:
        if not returned.is_set():
            raise _Overdue

    def back_up_timer() -> None:
        """A process has one timer, which a function cancels if it sets an alarm, as math-verify does."""
        delay = seconds
        while not returned.wait(delay + REPEAT_SECONDS / 10):
            signal.pthread_kill(caller, signal.SIGALRM)
            delay = REPEAT_SECONDS

    started, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    (watchdog := threading.Thread(target=back_up_timer, daemon=True)).start()
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, REPEAT_SECONDS)
    try:
        result = function()
    except _Overdue:
        raise _timed_out(seconds) from None
    finally:
        returned.set()
        watchdog.join()
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
    # It may have swallowed the interruption, and made up a result.
    if time.monotonic() - started >= seconds:
        raise _timed_out(seconds)
    return result


class EventLoop:
    """One loop for the whole run, since async clients are tied to theirs. It has its own thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, daemon=True).start()

    def start(self, function: Callable[[], Awaitable[Any]], seconds: float | None) -> Callable[[], Any]:
        """Returns the function that waits for the result, or raises TimeoutError."""

        async def work() -> Any:
            return await function()

        future, started = asyncio.run_coroutine_threadsafe(work(), self._loop), time.monotonic()
        return lambda: _wait(future, seconds, time.monotonic() - started)

    def _run(self) -> None:
        while True:
            # These end a loop as well as their task, whose result would then never arrive.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()


def _in_thread(function: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _wait(future: Future[Any], seconds: float | None, spent: float = 0) -> Any:
    try:
        future.exception(None if seconds is None else max(seconds - spent, 0))
    except TimeoutError:
        future.cancel()
        raise _timed_out(seconds) from None
    return future.result()


def _timed_out(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"no answer within its timeout of {seconds:g} s")
