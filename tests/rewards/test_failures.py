"""A reward that fails or hangs never turns into a score."""

import asyncio
import multiprocessing
import re
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import rlhf
from rlhf import UserError
from rlhf.data.rows import PromptRow
from rlhf.recipe.rewards import RewardSettings
from tests.rewards.test_functions import mix
from tests.tiny import episode

EPISODES = [episode(PromptRow("Q", f"line {n}", {}, "Q"), text, [], True) for n, text in enumerate("abc")]


def sleeps(completions):
    time.sleep(5 * ("b" in completions))
    return [1] * len(completions)


def backtracks(completions):
    re.match("(a+)+$", "a" * 60 * ("b" in completions) + "!")
    return [1] * len(completions)


def swallows(completions):
    with suppress(BaseException):
        sleeps(completions)
    return [1] * len(completions)


def cancels_our_timer(completions):
    signal.alarm(0)  # As math-verify does after each comparison.
    return sleeps(completions)


async def waits(completions):
    await asyncio.sleep(5 * ("b" in completions))
    return [1] * len(completions)


def raises(completions):
    return [1 / (text != "b") for text in completions]


def gives_nan(completions):
    return [float("nan") if text == "b" else 1 for text in completions]


@pytest.mark.parametrize("function", [sleeps, backtracks, swallows, waits])
def test_a_hang_stops_the_run_after_the_timeout(function):
    with pytest.raises(UserError, match=rf"{function.__name__} raised TimeoutError: .* 0\.1 s"):
        mix({"function": function, "timeout": 0.1})(EPISODES)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_the_timeout_holds_off_the_main_thread_too():
    with ThreadPoolExecutor() as pool, pytest.raises(UserError, match="TimeoutError"):
        pool.submit(mix({"function": sleeps, "timeout": 0.1}), EPISODES).result()


@pytest.mark.parametrize("function", [sleeps, waits, raises, gives_nan])
def test_with_drop_only_the_failed_row_goes_and_no_other_reward_scores_it(function):
    failing = {"function": function, "timeout": 0.5, "on_error": "drop", "name": "f"}
    scores = mix(failing, {"function": lambda: [2, 2, 2]})(EPISODES)
    assert [(score.total, score.parts["f/failed"]) for score in scores] == [(3, 0), (None, 1), (3, 0)]


def test_dropping_stops_at_its_cap():
    reward = mix({"function": raises, "on_error": "drop", "max_dropped": 0.04})
    for _ in range(4):
        reward(EPISODES)
    with pytest.raises(UserError, match=r"5 of the last 14 rows, which is past max_dropped.*ZeroDivision"):
        reward(EPISODES)


def test_async_rewards_overlap_and_keep_their_loop_while_plain_ones_stay_on_the_main_thread():
    meeting, loops = threading.Barrier(3, timeout=5), set()

    async def meets():
        loops.add(asyncio.get_running_loop())
        await asyncio.to_thread(meeting.wait)
        return [1, 1, 1]

    def plain():
        meeting.wait()
        return [threading.current_thread() is threading.main_thread()] * 3

    reward = mix({"function": plain}, {"function": meets}, {"function": meets})
    assert [reward(EPISODES)[0].total for _ in range(2)] == [3, 3] and len(loops) == 2


def test_failed_rows_are_counted_in_the_metrics(policy_recipe):
    def picky(prompts):
        return [1 / (prompt != "x") for prompt in prompts]

    metrics = rlhf.trainer(
        policy_recipe, rewards=[{"function": picky, "on_error": "drop"}], batch_size=5
    ).step()
    assert (metrics["reward"], metrics["dropped"], metrics["reward/picky/failed"]) == (1, 0.2, 0.2)


def test_a_function_that_sets_its_own_alarm_is_still_interrupted():
    started = time.monotonic()
    with pytest.raises(UserError, match="TimeoutError"):
        mix({"function": cancels_our_timer, "timeout": 0.1})(EPISODES)
    assert time.monotonic() - started < 3


def exits():
    sys.exit(0)


async def exits_async():
    sys.exit(0)


async def exits_in_a_task():
    await asyncio.gather(exits_async())


@pytest.mark.parametrize("function", [exits, exits_async, exits_in_a_task])
def test_sys_exit_is_a_failure_each_time(function):
    reward = mix({"function": function, "timeout": 5})
    for _ in range(2):
        with pytest.raises(UserError, match=rf"{function.__name__} called sys.exit\(0\)"):
            reward(EPISODES)


def test_sys_exit_at_import_is_a_failure(tmp_path):
    (tmp_path / "mine.py").write_text("import sys\nsys.exit()")
    with pytest.raises(UserError, match=r"mine\.py.*sys\.exit"):
        mix({"function": f"{tmp_path / 'mine.py'}:f"})


POOLED = """
import multiprocessing

def size(text):
    return len(text)

def pooled(completions, method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(size, completions)
"""


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_function_from_a_file_can_start_a_process_pool(tmp_path, method):
    (tmp_path / "mine.py").write_text(POOLED)
    reward = mix({"function": f"{tmp_path / 'mine.py'}:pooled", "args": {"method": method}, "timeout": 60})
    assert [score.total for score in reward(EPISODES)] == [1, 1, 1]


SECRET = "tok-4f9a-not-real"


def remote(completions, headers, fault):
    key = headers["Authorization"].split()[1]
    if fault == "raise":
        raise ValueError(f"401 for /score?key={key}")
    return {"row": [ValueError(key)] * len(completions), "dict": {"pad": "x" * 55, "key": key}}[fault]


@pytest.mark.parametrize("on_error", ["stop", "drop"])
@pytest.mark.parametrize("bound", [{"fault": fault} for fault in ("raise", "row", "dict")] + [{"typo": 1}])
def test_no_message_shows_what_a_partial_binds(bound, on_error, capsys):
    function = partial(remote, headers={"Authorization": f"Bearer {SECRET}"}, **bound)
    settings = {"function": function, "on_error": on_error, "max_dropped": 0.02}
    with pytest.raises(UserError, match=r"reward (function )?remote") as failure:
        mix(settings)(EPISODES)
    shown = [
        *traceback.format_exception(failure.value),
        capsys.readouterr().err,
        repr(RewardSettings(**settings)),
    ]
    assert SECRET[:6] not in "".join(shown)
