"""A run that was stopped, killed or short of disk ends as an unbroken one does."""

import json
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import rlhf
from rlhf import UserError
from rlhf.control.off_policy import ReplayBuffer
from rlhf.errors import RunFailed, Stopped
from rlhf.runs.disk import digest
from rlhf.runs.folder import Run
from rlhf.trainers.base import Trainer
from tests import tiny
from tests.launching import ROOT, finish, start

OWN = ROOT / "tests" / "custom_code.py"


@contextmanager
def after_step(count, action):
    step, calls = Trainer.step, []

    def counted(self):
        metrics = step(self)
        calls.append(None)
        if len(calls) == count:
            action()
        return metrics

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", counted)
        yield


def stop_after(count, recipe, number=signal.SIGTERM, **keys):
    with after_step(count, lambda: signal.raise_signal(number)), pytest.raises(Stopped):
        rlhf.train(recipe, **keys)
    return Run(Path(keys.get("output", recipe["output"])))


def steps_kept(run):
    return [checkpoint.step for checkpoint in run.checkpoints.newest_first()]


def weights(run):
    return load_file(run.model / "model.safetensors")


def assert_identical(run, expected):
    assert_close(weights(run), weights(expected), atol=0, rtol=0)
    assert [line | {"seconds": 0} for line in run.metrics] == [
        line | {"seconds": 0} for line in expected.metrics
    ]
    assert run.summary["eval"] == expected.summary["eval"]
    assert len({digest(path) for side in (run, expected) for path in side.path.glob("samples.jsonl")}) <= 1


CASES = {
    "controllers": (
        "policy",
        {"algorithm": {"name": "ppo-penalty"}, "reference_kl": {"target": 0.1, "horizon": 1}},
    ),
    "bf16": ("policy", {"precision": "bf16", "critic": "separate", "freeze": 0.5}),
    "fp16": ("policy", {"precision": "fp16"}),
    "lora": ("policy", {"lora": {"rank": 2}, "critic": "separate"}),
    "attributes": ("policy", {"algorithm": {"advantage": {"use": f"{OWN}:Remembering"}}}),
    "state_dict": (
        "policy",
        {"algorithm": {"name": "reinforce", "advantage": {"use": f"{OWN}:WithStateDict"}}},
    ),
    "random": ("policy", {"rewards": [{"function": f"{OWN}:noisy"}]}),
    "reward": ("reward", {}),
}


@pytest.mark.parametrize(("task", "changes"), CASES.values(), ids=CASES)
def test_a_signal_saves_and_the_resumed_run_is_the_unbroken_one(request, tmp_path, task, changes):
    recipe = request.getfixturevalue(f"{task}_recipe") | {"steps": 5} | changes
    assert steps_kept(stop_after(2, recipe)) == [2]
    assert steps_kept(stop_after(1, recipe, signal.SIGINT)) == [3, 2]
    run = rlhf.train(recipe)
    assert steps_kept(run) == [5, 3]
    assert_identical(run, rlhf.train(recipe, output=tmp_path / "unbroken"))


def test_the_best_weights_outlast_a_resume_and_an_extension(reward_recipe, tmp_path):
    rows = [{"prompt": f"Q{n}", "chosen": f"{n * 7}?", "rejected": f"{n * 7}!"} for n in range(40, 50)]
    reward_recipe["data"]["validation"] = tiny.write_rows(tmp_path / "reversed.jsonl", rows)
    recipe = reward_recipe | {"steps": 4, "validate_every": 1}
    stop_after(2, recipe)
    run, unbroken = rlhf.train(recipe), rlhf.train(recipe, output=tmp_path / "unbroken")
    assert_identical(run, unbroken)
    assert rlhf.train(recipe, steps=6).summary["eval"]["after"]["kept_step"] == 1
    assert_close(weights(run), weights(unbroken), atol=0, rtol=0)


def test_sigkill_at_random_moments_changes_nothing(policy_recipe, tmp_path):
    recipe = policy_recipe | CASES["controllers"][1] | {"steps": 30}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    with (tmp_path / "out").open("w") as out:
        finish(
            start(ROOT / "scripts" / "kill_and_resume.py", tmp_path / "recipe.yaml", "--kills=12", stdout=out)
        )
    outcome = json.loads((tmp_path / "out").read_text())
    assert outcome["identical"] and outcome["kills"] >= 6


REPLAY = {"random_steps": 200, "batch_size": 8, "buffer_size": 220, "updates_per_step": 0.15}


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("CartPole-v1", {"name": "reinforce"}),
        ("CartPole-v1", {"name": "ppo-penalty"}),
        ("Acrobot-v1", {"name": "a2c"}),
        ("MountainCar-v0", {"name": "ppo-clip"}),
        (
            "MountainCarContinuous-v0",
            {"name": "td3", "exploration": {"noise": "ornstein-uhlenbeck"}} | REPLAY,
        ),
        ("Pendulum-v1", {"name": "sac"} | REPLAY),
        ("Pendulum-v1", {"name": "compatible-dpg"} | REPLAY),
    ],
)
def test_classic_control_resumes_exactly(tmp_path, env, algorithm):
    recipe = {
        "task": "control",
        "env": env,
        "algorithm": algorithm,
        "steps": 600,
        "envs": 2,
        "eval_episodes": 1,
    }
    recipe |= {
        "normalise": {"observations": True, "rewards": True},
        "max_episode_steps": 50,
        "output": tmp_path / "run",
    }
    stop_after(1, recipe)
    assert_identical(rlhf.train(recipe), rlhf.train(recipe, output=tmp_path / "unbroken"))


def test_another_environment_resumes_with_new_episodes(tmp_path):
    recipe = {"task": "control", "env": "FrozenLake-v1", "steps": 400, "envs": 4, "output": tmp_path / "run"}
    stop_after(1, recipe)
    run, trainer = rlhf.train(recipe), rlhf.trainer(recipe)
    trainer.step()
    trainer.after_loading()
    trainer.reward_normaliser._returns[:] = 0
    assert trainer.step() | {"seconds": 0} == run.metrics[1] | {"seconds": 0}


def test_a_larger_buffer_keeps_the_transitions_in_their_order():
    old, new = (ReplayBuffer(capacity, 1, 1) for capacity in (3, 4))
    old.load_state_dict({"rows": torch.tensor([3.0, 4, 2])[:, None].expand(3, 5), "added": 5})
    new.load_state_dict(old.state_dict())
    assert new.state_dict()["rows"][:, 0].tolist() == [2, 3, 4] and new.added == 3


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "state-0.pt", "checkpoint.json"])
@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(
    policy_recipe, tmp_path, capsys, file, damage
):
    recipe = policy_recipe | {"steps": 3, "checkpoint": {"every_steps": 1}}
    path = stop_after(2, recipe).checkpoints.at(2).path / file
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x81
    path.write_bytes(content) if damage == "flip" else path.unlink()
    run = rlhf.train(recipe)
    said = capsys.readouterr().err
    assert f"step-2 is damaged in {file}" in said and "Resuming from the checkpoint of step 1" in said
    assert_identical(run, rlhf.train(recipe, output=tmp_path / "unbroken"))


def test_with_no_whole_checkpoint_nothing_is_overwritten(policy_recipe):
    run = stop_after(1, policy_recipe)
    (run.checkpoints.at(1).path / "state-0.pt").write_bytes(b"")
    with pytest.raises(UserError, match=r"No checkpoint .* is whole"):
        rlhf.train(policy_recipe)
    assert len(run.metrics) == 1


def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(policy_recipe, tmp_path, capsys):
    """Past the system's limit on a file's size, writes fail as they do on a full disk."""
    recipe, limits = (
        policy_recipe | {"steps": 4, "checkpoint": {"every_steps": 1, "keep": 1}},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    try:
        with (
            after_step(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))),
            pytest.raises(RunFailed, match=r"File too large.* The checkpoint of step 1 is whole"),
        ):
            rlhf.train(recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "The checkpoint of step 2 could not be written: File too large" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-1"]
    assert_identical(rlhf.train(recipe), rlhf.train(recipe, output=tmp_path / "unbroken"))


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("file", [".metadata", "state-0.pt"])
def test_a_checkpoint_cannot_run_code(policy_recipe, tmp_path, file):
    folder = stop_after(1, policy_recipe).checkpoints.at(1).path
    (folder / file).write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran"), protocol=2))
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["files"][file] = digest(folder / file)
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="could run code"):
        rlhf.train(policy_recipe)
    assert not (tmp_path / "ran").exists()


def test_a_resume_takes_only_keys_that_say_how_to_run(policy_recipe, tmp_path):
    run = stop_after(1, policy_recipe)
    with pytest.raises(UserError, match=rf"differs in optimizer\.lr\. .* --from={run.path}"):
        rlhf.train(policy_recipe, {"optimizer.lr": 1})
    with pytest.raises(UserError, match="differs in steps"):
        rlhf.train(policy_recipe, steps=1)
    rlhf.train(
        policy_recipe, token_budget=9, activation_checkpointing=True, sharding="ddp", checkpoint={"keep": 1}
    )
    assert steps_kept(run) == [2]
    assert_close(
        weights(run), weights(rlhf.train(policy_recipe, output=tmp_path / "unbroken")), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("short", [{"steps": 2}, {"epochs": 2}])
def test_more_steps_extend_a_finished_run_on_the_new_schedule(policy_recipe, tmp_path, capsys, short):
    rlhf.train(policy_recipe, **short)
    assert [line["lr"] for line in rlhf.train(policy_recipe, steps=4).metrics] == [1e-3, 5e-4, 5e-4, 2.5e-4]
    assert "Extending from 2 to 4 steps" in capsys.readouterr().err
    steady = policy_recipe | {
        "optimizer": {"lr": 1e-3, "schedule": "constant"},
        "output": tmp_path / "steady",
    }
    rlhf.train(steady, **short)
    assert_identical(rlhf.train(steady, steps=4), rlhf.train(steady, steps=4, output=tmp_path / "unbroken"))


def test_from_goes_on_with_the_weights_optimizer_controllers_and_data(policy_recipe, reward_recipe, tmp_path):
    recipe = policy_recipe | {
        "optimizer": {"lr": 1e-3, "schedule": "constant"},
        "stages": {"judge": reward_recipe},
    }
    recipe |= {"reference_kl": {"target": 0.1, "horizon": 1}, "rewards": [{"model": "stage:judge"}]}
    first = rlhf.train(recipe)
    second = rlhf.train(recipe, start_from=first.path, output=tmp_path / "second")
    assert second.summary["eval"]["before"] == first.summary["eval"]["after"]
    assert_close(
        weights(second), weights(rlhf.train(recipe, steps=4, output=tmp_path / "four")), atol=0, rtol=0
    )
    assert Run(second.path / "stages" / "judge").summary == Run(first.path / "stages" / "judge").summary

    changes = {
        "algorithm.name": "grpo",
        "algorithm.group_size": 3,
        "reference_kl.coefficient": 0.5,
        "optimizer.lr": 0,
    }
    third = rlhf.train(recipe, changes, start_from=first.path, output=tmp_path / "third")
    assert third.metrics[0]["reference_kl_coefficient"] == 0.5
    assert_close(weights(third), weights(first), atol=0, rtol=0)
    with pytest.raises(UserError, match="would not train the same weights"):
        rlhf.train(recipe, lora={}, start_from=first.path, output=tmp_path / "fourth")


@pytest.mark.parametrize(
    ("name", "cause"), [("Unsavable", "numbers is a list_iterator"), ("Late", "after the start")]
)
def test_state_that_cannot_be_kept_is_refused_after_one_step(policy_recipe, name, cause):
    with pytest.raises(UserError, match=cause):
        rlhf.train(policy_recipe, algorithm={"advantage": {"use": f"{OWN}:{name}"}}, steps=1000)


def test_a_changed_template_is_a_changed_reward_model(policy_recipe, chat_reward_model, tmp_path):
    judge = shutil.copytree(chat_reward_model, tmp_path / "judge")
    stop_after(1, policy_recipe, rewards=[{"model": judge}])
    (judge / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(UserError, match="differs in a model's tokenizer, template"):
        rlhf.train(policy_recipe, rewards=[{"model": judge}])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reward_can_still_end_its_own_child_process(policy_recipe):
    def exit_status(prompts):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        time.sleep(0.1)
        child.terminate()
        child.join()
        return [child.exitcode] * len(prompts)

    assert (
        rlhf.train(policy_recipe, rewards=[{"function": exit_status}], steps=1).metrics[0]["reward"]
        == -signal.SIGTERM
    )


def test_two_runs_cannot_share_a_folder(policy_recipe):
    def second_run():
        with pytest.raises(UserError, match="Another run is using"):
            rlhf.train(policy_recipe)

    with after_step(1, second_run):
        assert [line["step"] for line in rlhf.train(policy_recipe).metrics] == [1, 2]


def test_saving_by_the_clock_stays_within_its_share_of_the_time(policy_recipe):
    run = rlhf.train(policy_recipe, steps=60, checkpoint={"every_minutes": 1e-6, "keep": 100})
    *_, first = steps_kept(run)
    assert first == 1 and len(steps_kept(run)) < 15
