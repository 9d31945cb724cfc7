"""A reward that fails or hangs never turns into a score."""

import asyncio
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import rlhf
from rlhf import UserError
from rlhf.data.rows import PromptRow
from tests.rewards.test_functions import mix
from tests.tiny import episode

REPLIES = [episode(PromptRow("Q", f"line {n}", {}, "Q"), text, [], True) for n, text in enumerate("abc")]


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
        mix({"function": function, "timeout": 0.1})(REPLIES)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_the_timeout_holds_off_the_main_thread_too():
    with ThreadPoolExecutor() as pool, pytest.raises(UserError, match="TimeoutError"):
        pool.submit(mix({"function": sleeps, "timeout": 0.1}), REPLIES).result()


@pytest.mark.parametrize("function", [sleeps, waits, raises, gives_nan])
def test_with_drop_only_the_failed_row_goes_and_no_other_reward_scores_it(function):
    failing = {"function": function, "timeout": 0.5, "on_error": "drop", "name": "f"}
    scores = mix(failing, {"function": lambda: [2, 2, 2]})(REPLIES)
    assert [(score.total, score.parts["f/failed"]) for score in scores] == [(3, 0), (None, 1), (3, 0)]


def test_dropping_stops_at_its_cap():
    reward = mix({"function": raises, "on_error": "drop", "max_dropped": 0.04})
    for _ in range(4):
        reward(REPLIES)
    with pytest.raises(UserError, match=r"5 of the last 14 rows, which is past max_dropped.*ZeroDivision"):
        reward(REPLIES)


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
    assert [reward(REPLIES)[0].total for _ in range(2)] == [3, 3] and len(loops) == 2


def test_failed_rows_are_counted_in_the_metrics(policy_recipe):
    def picky(prompts):
        return [1 / (prompt != "x") for prompt in prompts]

    metrics = rlhf.trainer(
        policy_recipe, rewards=[{"function": picky, "on_error": "drop"}], batch_size=5
    ).step()
    assert (metrics["reward"], metrics["dropped"], metrics["reward/picky/failed"]) == (1, 0.2, 0.2)
