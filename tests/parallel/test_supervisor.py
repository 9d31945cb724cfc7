"""The supervisor that `processes` and comparisons share."""

import os
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest

from rlhf.parallel.supervisor import supervising
from tests.launching import finish, start

UNGUARDED = """
import functools, sys
from rlhf.parallel.supervisor import refuse_unguarded_script, supervising
refuse_unguarded_script()
with supervising() as supervisor:
    supervisor.start(0, functools.partial(exec, sys.argv[2], {}), {}, is_rank=sys.argv[1] == "rank")
    outcome = supervisor.wait()[1]
    print(outcome.kind, outcome.message, supervisor.signals)
"""
WITH_WORKER = """
import multiprocessing, os, time
worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
worker.start()
print(os.getpid(), worker.pid, flush=True)
"""
STUCK = "from rlhf.parallel.signals import deferred_stops\nwith deferred_stops():\n" + "".join(
    f"    {line}\n" for line in [*WITH_WORKER.splitlines(), "for _ in range(6000): time.sleep(0.01)"]
)


def script(tmp_path, *words):
    (tmp_path / "script.py").write_text(UNGUARDED)
    return start(tmp_path / "script.py", *words, stdout=subprocess.PIPE, start_new_session=True)


def has_ended(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_it_says_how_each_child_ended(tmp_path):
    cases = [
        ("import os; print(os.environ['GIVEN'])", "finished", "It ended with status 0."),
        ("import rlhf; raise rlhf.UserError('No such key.')", "user_error", "No such key."),
        ("from rlhf.errors import Stopped; raise Stopped(15)", "stopped", "It ended with status 143."),
        ("1 / 0", "exception", "ZeroDivisionError: division by zero"),
        ("import os; os._exit(3)", "exited", "It ended with status 3."),
        ("import os; os.kill(os.getpid(), 15)", "exited", "It was killed by SIGTERM."),
    ]
    with supervising() as supervisor:
        for index, (code, *_) in enumerate(cases):
            supervisor.start(index, partial(exec, code, {}), {"GIVEN": "here"}, tmp_path / str(index))
        found = dict(supervisor.wait() for _ in cases)
    for index, (_, kind, last_line) in enumerate(cases):
        assert (found[index].kind, found[index].describe("It").splitlines()[-1]) == (kind, last_line)
    assert (tmp_path / "0").read_text() == "here\n"


def test_a_killed_child_is_noticed_while_its_own_worker_lives(tmp_path):
    with supervising() as supervisor:
        supervisor.start(0, partial(exec, WITH_WORKER + "os.kill(os.getpid(), 9)", {}), {}, tmp_path / "log")
        assert supervisor.wait()[1].status == -9
    worker = psutil.Process(int((tmp_path / "log").read_text().split()[1]))
    assert worker.status() != psutil.STATUS_ZOMBIE
    worker.kill()


@pytest.mark.parametrize(("role", "said"), [("job", "finished"), ("rank", "user_error With processes")])
def test_only_a_rank_imports_the_script_and_needs_a_main_guard(tmp_path, role, said):
    assert script(tmp_path, role, "pass").communicate(timeout=60)[0].startswith(said)


def test_children_and_their_workers_end_with_a_killed_parent(tmp_path):
    parent = script(tmp_path, "job", STUCK)
    pids = list(map(int, parent.stdout.readline().split()))
    parent.kill()
    assert len(pids) == 2 and all(map(has_ended, pids))
    finish(parent, -9)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the parent", "from a terminal"])
def test_a_second_ctrl_c_ends_all_with_no_traceback(tmp_path, send):
    parent = script(tmp_path, "job", STUCK)
    pids = list(map(int, parent.stdout.readline().split()))
    send(parent.pid, signal.SIGINT)
    assert any("Saving and stopping" in line for line in parent.stderr)
    time.sleep(0.1)
    send(parent.pid, signal.SIGINT)
    said, errors = parent.communicate(timeout=30)
    assert said.endswith("[2, 2]\n") and "Traceback" not in errors and all(map(has_ended, pids))
