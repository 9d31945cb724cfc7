"""`processes: N`: starting the processes of one machine, and ending them all when one fails."""

import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from rlhf.errors import PeerLost, RunFailed, Stopped, UserError
from rlhf.parallel.process_group import join, leave
from rlhf.parallel.signals import handling_stops


def launch(work: Callable[[], object], count: int) -> None:
    """Run `work` in each process. Raises the first one's error."""
    try:
        pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"With processes, a recipe's functions must be at the top level of a file: {error}"
        ) from None
    received: list[int] = []
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("spawn").Process
        workers = [start(target=_serve, args=(work, index, count, Path(folder))) for index in range(count)]

        def pass_on(number: int) -> None:
            received.append(number)
            for worker in filter(BaseProcess.is_alive, workers):
                worker.kill() if received.count(signal.SIGINT) > 1 else worker.terminate()

        for worker in workers:
            worker.start()
        with handling_stops(pass_on):
            failed = _wait_for(workers)
        outcome = Path(folder, "outcome")
        kind, detail = json.loads(outcome.read_bytes()) if outcome.exists() else ("", 0)
    if kind in ("fault", "failure"):
        raise (UserError if kind == "fault" else RunFailed)(detail)
    if received or kind == "stopped":
        raise Stopped(received[0] if received else detail)
    if failed:
        raise RunFailed(_describe(*min(failed, key=lambda pair: pair[1])))


def _wait_for(workers: Sequence[BaseProcess]) -> list[tuple[int, int]]:
    """The index and the exit code of each that failed by itself. Killing the rest costs no checkpoint."""
    while True:
        codes = [worker.exitcode for worker in workers]
        if None not in codes or any(codes):
            break
        wait([worker.sentinel for worker, code in zip(workers, codes, strict=True) if code is None])
    for worker in workers:
        worker.kill()
        worker.join()
    return [(index, code) for index, code in enumerate(codes) if code]


def _describe(index: int, code: int) -> str:
    if code > 0:
        return f"Process {index} ended with status {code}."
    cause = " The system does that when memory runs out: see --dry_run." if code == -9 else ""
    return f"Process {index} was killed by {signal.Signals(-code).name}.{cause}"


def _serve(work: Callable[[], object], index: int, count: int, folder: Path) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    os.environ.update(
        RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    # They meet through a file and talk over loopback, so that no port is open to other machines.
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)

    def report(kind: str, detail: object, status: int) -> None:
        (own := folder / str(index)).write_text(json.dumps([kind, detail]))
        with suppress(FileExistsError):  # The first to report is the cause.
            (folder / "outcome").hardlink_to(own)
        sys.stdout.flush()
        os._exit(status)

    try:
        import torch

        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // count, 1))
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        join(init_method=(folder / "store").as_uri(), rank=index, world_size=count)
        work()
        leave()
    except Stopped as stop:
        report("stopped", stop.signal, 0)
    except KeyboardInterrupt:
        report("stopped", signal.SIGINT, 1)
    except PeerLost:
        os._exit(1)
    except (UserError, RunFailed) as error:
        report("fault" if isinstance(error, UserError) else "failure", str(error), 1)
    except Exception:
        report("failure", f"Process {index} failed.\n{traceback.format_exc()}", 1)


def _end_with_launcher() -> None:
    """A process that outlived it would keep the run's folder locked."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
