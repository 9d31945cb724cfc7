"""A reward that fails costs no step, and a run knows when the user's code has changed."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import yaml

import rlhf
import rlhf.rewards
from rlhf import UserError
from rlhf.cli import main
from rlhf.runs.disk import digest
from rlhf.runs.folder import Run
from tests import tiny
from tests.runs.test_resuming import assert_identical, steps_kept, stop_after

NOISY = """
import random, sys, tempfile, time
import torch

STARTED, calls = time.time_ns(), []

def noisy(completion_ids):
    scores = [ids[0] / 100 + torch.rand(()).item() + 0 * STARTED for ids in completion_ids]
    calls.append(None)
    if len(calls) == {failing_call}:
        sys.exit(0)
    return scores
"""


# With an evaluation after each step, the calls are: before, step 1, evaluation, step 2, evaluation, ...
@pytest.mark.parametrize(("failing_call", "step"), [(4, 1), (5, 2), (7, 3)])
def test_a_mended_reward_goes_on_as_if_it_had_never_failed(
    policy_recipe, tmp_path, capsys, failing_call, step
):
    code, file = tmp_path / "mine.py", tmp_path / "recipe.yaml"
    recipe = policy_recipe | {
        "steps": 3,
        "rewards": [{"function": f"{code}:noisy"}],
        "evaluation": {"every": 1},
    }
    file.write_text(yaml.safe_dump(recipe))
    code.write_text(NOISY.format(failing_call=failing_call))
    assert main(["train", str(file)]) == 2 and "called sys.exit(0)" in capsys.readouterr().err
    run = Run(tmp_path / "run")
    assert steps_kept(run) == [step]

    code.write_text(NOISY.format(failing_call=None))
    assert main(["train", str(file)]) == 2 and "add --accept_changes" in capsys.readouterr().err
    assert main(["train", str(file), "--accept_changes", "--seed=1"]) == 2
    assert main(["train", str(file), "--accept_changes"]) == 0
    assert run.summary["accepted_changes"] == [{"step": step, "keys": ["rewards.0.function"]}]
    assert_identical(run, unbroken := rlhf.train(recipe, output=tmp_path / "unbroken"))
    assert run.evaluations == unbroken.evaluations
    assert main(["train", str(file)]) == 0  # Although STARTED differs at every import.


def test_a_change_is_accepted_once_for_all_stages(policy_recipe, tmp_path):
    (code := tmp_path / "mine.py").write_text("def f(prompts): return [1] * len(prompts)")
    recipe = policy_recipe | {"rewards": [{"function": f"{code}:f"}]}
    recipe |= {"stages": {"first": recipe | {"steps": 1}}}
    stop_after(2, recipe)
    code.write_text("def f(prompts): return [2] * len(prompts)")
    rlhf.train(recipe, accept_changes=True)
    assert [line["reward"] for line in rlhf.train(recipe).metrics] == [1, 2]


def test_a_resume_takes_another_way_to_handle_failures(policy_recipe):
    stop_after(1, policy_recipe, signal.SIGHUP)
    changes = {"rewards.0.on_error": "drop", "rewards.0.timeout": 5, "rewards.0.max_dropped": 1}
    run = rlhf.train(policy_recipe, changes)
    assert (
        set(run.accepted_changes[0]["keys"]) == set(changes) and run.metrics[1]["reward/mean_id/failed"] == 0
    )
    assert "on_error: drop" in (run.path / "recipe.yaml").read_text()
    assert rlhf.train(policy_recipe, steps=3).metrics[2].get("reward/mean_id/failed") is None


CELL = """
SCALE, cache, stats = {scale}, {{}}, {{"calls": {calls}, "offset": {offset}}}

def reward(completion_ids):
    stats["calls"] += 1
    return [cache.setdefault(ids[0], ids[0] * SCALE + stats["offset"]) for ids in completion_ids]
"""


def test_a_notebook_function_resumes_unless_it_has_changed(policy_recipe):
    def rewards(scale=1, offset=0, calls=0):
        cell = CELL.format(scale=scale, offset=offset, calls=calls)
        exec(compile(cell, f"<cell-{calls}>", "exec"), names := {"__name__": "__main__"})
        return [{"function": names["reward"]}]

    recipe, first = policy_recipe | {"steps": 4}, rewards(calls=7)
    stop_after(1, recipe, rewards=first)
    stop_after(1, recipe, rewards=first)
    for change, name in (({"scale": 2}, "SCALE"), ({"offset": 1}, "stats")):
        with pytest.raises(UserError, match=rf"differs in rewards\.0\.function\. .* that is {name}\."):
            rlhf.train(recipe, rewards=rewards(**change))
    assert "accepted_changes" not in rlhf.train(recipe, rewards=rewards()).summary


RULES = "19d0989332d3afa3c417d8dd3af760e5710591f19c2de7004e63862dac8acf95"
"""The SHA-256 of the file that held `length` in format 1."""


@pytest.mark.parametrize(
    ("function", "stored", "other"),
    [
        (tiny.mean_id, f"sha256:{digest(Path(tiny.__file__))}:mean_id", tiny.vowel_share),
        (rlhf.rewards.length, f"sha256:{RULES}:length", tiny.mean_id),
        (
            partial(rlhf.rewards.length, target=918273),
            "/gone/rlhf/rewards/rules.py:length((), {'target': 918273})",
            partial(rlhf.rewards.length, target=4),
        ),
    ],
)
def test_a_function_object_of_format_1_is_known_again(policy_recipe, function, stored, other):
    reward = {"function": function, "args": {"target": 3} if function is rlhf.rewards.length else {}}
    marker = stop_after(1, policy_recipe, rewards=[reward]).path / "run.json"
    identity = json.loads(marker.read_bytes())["identity"]
    del identity["code"]
    identity["rewards"][0]["function"] = stored
    marker.write_text(json.dumps({"rlhf_run": True, "format_version": 1, "identity": identity}))
    with pytest.raises(UserError, match=r"differs in rewards\.0\.function\."):
        rlhf.train(policy_recipe, rewards=[reward | {"function": other}])
    assert rlhf.train(policy_recipe, rewards=[reward]).finished and "918273" not in marker.read_text()
