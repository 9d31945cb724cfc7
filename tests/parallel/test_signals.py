"""Stop signals as a terminal sends them: to the whole process group, and with the terminal gone."""

import os
import pty
import signal
import subprocess
import time

import pytest

import rlhf
from rlhf.errors import Stopped
from rlhf.runs.folder import Run
from tests.launching import finish, start

# A step of a worker pool, with no torch, since what is tested is who survives which signal.
STEP = """
import atexit, multiprocessing, sys, time
from rlhf.parallel.signals import command_stops, deferred_stops
atexit.register(lambda: (print("exiting", flush=True), time.sleep(float(sys.argv[2]))))
try:
    with command_stops(), multiprocessing.get_context("fork").Pool(1) as pool, deferred_stops() as signals:
        pool.apply(int)
        print("stepping", flush=True)
        while not signals:
            pool.apply(time.sleep, [0.01])
        print("saving", flush=True)
        pool.apply(time.sleep, [float(sys.argv[1])])
        print("saved", flush=True)
        raise KeyboardInterrupt
except KeyboardInterrupt:
    sys.exit(130)
"""
PRINTING = """
import gymnasium
class Printing(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
    def step(self, action):
        print("step", flush=True)
        return super().step(action)
gymnasium.register("Printing-v0", Printing)
"""


def stepping(saving_seconds, exit_seconds):
    process = start("-c", STEP, saving_seconds, exit_seconds, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout.readline() == "stepping\n"
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_rewards_worker_pool_outlives_a_terminals_signal_so_that_the_step_ends(number):
    process = stepping(0, 0)
    os.killpg(process.pid, number)
    said, errors = process.communicate(timeout=60)
    assert "saved" in said and "Traceback" not in errors


@pytest.mark.parametrize(("moment", "seconds"), [("saving", (60, 0)), ("exiting", (0, 60))])
def test_a_second_ctrl_c_stops_at_once_with_no_traceback(moment, seconds):
    process, started = stepping(*seconds), time.monotonic()
    os.killpg(process.pid, signal.SIGINT)
    assert f"{moment}\n" in process.stdout
    time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in finish(process, 130) and time.monotonic() - started < 30


def test_sighup_saves_and_stops_unless_it_is_ignored(policy_recipe, tmp_path):
    run = Run(tmp_path / "run")

    def hangs_up(prompts):
        if run.metrics:
            signal.raise_signal(signal.SIGHUP)
        return list(range(len(prompts)))

    recipe = policy_recipe | {"rewards": [{"function": hangs_up}], "steps": 4}
    before = signal.signal(signal.SIGHUP, lambda *_: pytest.fail("The run did not handle SIGHUP."))
    try:
        with pytest.raises(Stopped) as stop:
            rlhf.train(recipe)
        assert stop.value.signal == signal.SIGHUP
        assert [checkpoint.step for checkpoint in run.checkpoints.newest_first()] == [2]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert len(rlhf.train(recipe).metrics) == 4
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_closed_terminal_does_not_cost_several_processes_their_checkpoint(tmp_path):
    (tmp_path / "env.py").write_text(PRINTING)
    window, terminal = pty.openpty()
    flags = [f"--env={tmp_path}/env.py:Printing-v0", "--steps=9000000", "--eval_episodes=1", "--processes=2"]
    words = ["-m", "rlhf", "train", "cartpole-ppo-clip", *flags, f"--output={tmp_path}/run"]
    process = start(*words, stdout=terminal, stderr=terminal, start_new_session=True)
    run = Run(tmp_path / "run")
    os.close(terminal)
    while not run.has_steps:
        os.read(window, 65536)
    os.close(window)
    time.sleep(0.3)  # The shell passes the signal on only after the terminal has gone.
    os.killpg(process.pid, signal.SIGHUP)
    finish(process, 129)
    assert run.checkpoints.newest_first()[0].step == run.metrics[-1]["step"]
