"""Child processes: starting them, passing on stop signals, ending them with the parent, and how they ended.

It stands on `subprocess`. `multiprocessing`, and torch's launchers with it, would run an unguarded script
again in each child, and would miss the death of a child whose own workers hold its pipes open.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import spawn
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Literal, NoReturn

import psutil

from rlhf.errors import PeerLost, RunFailed, Stopped, UserError
from rlhf.parallel.signals import die_of, handling_stops

# Until the child has its handlers, Ctrl-C must not raise in it.
_CHILD = f"import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); from {__name__} import serve; serve()"
_importing_script = False

Kind = Literal["finished", "stopped", "user_error", "run_failed", "peer_lost", "exception", "exited"]


@dataclass(frozen=True)
class Outcome:
    """How a child ended. `message` is its error's or, for an unexpected exception, the traceback."""

    kind: Kind
    status: int
    """The exit status, or minus the signal that killed it."""
    message: str = ""

    def describe(self, subject: str) -> str:
        """Why it did not finish. `subject` is as in "Process 1"."""
        if self.message:
            return f"{subject} failed.\n{self.message}" if self.kind == "exception" else self.message
        if self.status >= 0:
            return f"{subject} ended with status {self.status}."
        name = next((known.name for known in signal.Signals if known == -self.status), "a signal")
        hint = " A process is killed by signal 9 when memory runs out: see --dry_run."
        return f"{subject} was killed by {name}.{hint if name == 'SIGKILL' else ''}"


class Supervisor:
    """Runs functions in new Python processes. Get one from `supervising`."""

    def __init__(self, folder: Path) -> None:
        self.signals: list[int] = []
        """The stop signals that this process has had."""
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self._folder = folder
        self._ended: SimpleQueue[int] = SimpleQueue()

    def start(
        self,
        index: int,
        work: Callable[[], object],
        environment: Mapping[str, str],
        log: Path | None = None,
        is_rank: bool = False,
    ) -> None:
        """Start `work`, which must pickle, with these further variables. `log` takes its stdout and stderr.

        A rank is one of a run's processes. It imports the main script, where the recipe's functions may be,
        and after an error skips Python's clean-up, which could wait for the other ranks.
        """
        setup = {
            key: value
            for key, value in spawn.get_preparation_data("").items()
            if key in ("sys_path", "sys_argv") or (is_rank and key.startswith("init_main"))
        }
        # Through a pipe and not a file, since a function's bound arguments may be secrets.
        request = pickle.dumps((setup, pickle.dumps(work), self._folder / str(index), is_rank))
        variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(setup["sys_path"])}
        with log.open("wb") if log else nullcontext() as output:
            process = self.running[index] = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        threading.Thread(target=self._attend, args=(index, process, request), daemon=True).start()
        if self.signals:
            process.terminate()

    def wait(self) -> tuple[int, Outcome]:
        """The next child to end."""
        index = None
        while index is None:
            with suppress(Empty):  # A signal that another thread took is handled only when this one wakes.
                index = self._ended.get(timeout=0.1)
        status, report = self.running.pop(index).returncode, self._folder / str(index)
        if not report.exists():
            return index, Outcome("exited" if status else "finished", status)
        kind, message = json.loads(report.read_bytes())
        return index, Outcome(kind, status, message)

    def stop(self, number: int) -> None:
        """Ask each child to save and stop. A second Ctrl-C kills them."""
        self.signals.append(number)
        for process in list(self.running.values()):
            _kill(process) if self.signals.count(signal.SIGINT) > 1 else process.terminate()

    def _attend(self, index: int, process: subprocess.Popen[bytes], request: bytes) -> None:
        """The child's stdin stays open, so that its end tells the child that this process has died."""
        assert process.stdin is not None
        with suppress(OSError), process.stdin as pipe:
            pipe.write(request)
            pipe.flush()
            process.wait()
        process.wait()
        self._ended.put(index)


@contextmanager
def supervising() -> Iterator[Supervisor]:
    """Stop signals go to the children in this block, and those still running at its end are killed."""
    with tempfile.TemporaryDirectory() as folder:
        supervisor = Supervisor(Path(folder))
        with handling_stops(supervisor.stop):
            try:
                yield supervisor
            finally:
                for process in supervisor.running.values():
                    _kill(process)
                for process in supervisor.running.values():
                    process.wait()


def refuse_unguarded_script() -> None:
    """A script that trains as it is imported would start processes without end."""
    if _importing_script:
        raise UserError(
            "With processes, each one imports your script again. "
            'Call rlhf under `if __name__ == "__main__":`.'
        )


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        _kill_descendants(process.pid)
        process.kill()


def _kill_descendants(pid: int) -> None:
    """A forked worker that lived on would keep the run's folder locked."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


def serve() -> None:
    """A child's main function."""
    global _importing_script
    setup, work, report, is_rank = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def end(kind: Kind, status: int, message: str = "") -> NoReturn:
        with suppress(OSError):  # On a full disk, the status alone must do.
            report.with_suffix(".partial").write_text(json.dumps([kind, message]))
            report.with_suffix(".partial").rename(report)
        if is_rank:
            with suppress(OSError):
                sys.stdout.flush()
            _exit_now(status)
        sys.exit(status)

    try:
        with handling_stops(die_of):
            _importing_script = True
            spawn.prepare(setup)
            _importing_script = False
            pickle.loads(work)()
    except Stopped as stop:
        end("stopped", 128 + stop.signal)
    except KeyboardInterrupt:
        end("exited", 128 + signal.SIGINT)
    except UserError as error:
        end("user_error", 2, str(error))
    except RunFailed as error:
        end("peer_lost" if isinstance(error, PeerLost) else "run_failed", 1, str(error))
    except Exception:
        end("exception", 1, traceback.format_exc())


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # Nothing more is written, so this returns when the other end closes.
    _exit_now(1)


def _exit_now(status: int) -> NoReturn:
    _kill_descendants(os.getpid())
    os._exit(status)
