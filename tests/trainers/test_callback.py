"""Evaluation during training: the judge, the kept model, alarms and trackers."""

import sys
from unittest.mock import Mock

import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlhf
from rlhf.experiments.alarms import Alarms
from rlhf.trainers.policy import PolicyTrainer
from tests import tiny


def some_vowels(completions):
    """It agrees with `vowel_share` up to a point."""
    return [-abs(share - 1) for share in tiny.vowel_share(completions)]


@pytest.fixture
def gamed(policy_recipe, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": f"Held {n}"} for n in range(40)])
    changes = {"rewards.0.function": tiny.vowel_share, "optimizer.lr": 4e-3, "data.eval": held_out}
    changes |= {
        "reference_kl.coefficient": 0.001,
        "evaluation": {"judge": {"function": some_vowels}, "every": 3, "validation_share": 0},
    }
    return rlhf.load_recipe(policy_recipe, changes, steps=30, batch_size=32)


def weights(run):
    return load_file(run.model / "model.safetensors")


def test_a_gamed_reward_raises_an_alarm_and_the_kept_model_is_from_before(gamed, tmp_path, capsys):
    run = rlhf.train(gamed)
    best = max(run.evaluations, key=lambda line: line["judge"])
    alarm = next(alarm for alarm in run.summary["alarms"] if alarm["kind"] == "judge")
    assert 0 < best["step"] == run.summary["kept_step"] < alarm["step"] < 30
    assert run.summary["eval"]["after"]["judge"] > run.evaluations[-1]["judge"] + 0.5
    assert run.summary["eval"]["after"]["judge"] != best["judge"]  # It was sampled anew.
    assert "gaming its reward" in capsys.readouterr().err and ">alarm<" in run.report.read_text("utf-8")

    # Without a judge, the same steps give the same weights: it is never optimised.
    plain = rlhf.trainer(gamed, {"evaluation.judge": None})
    for _ in range(best["step"]):
        plain.step()
    plain.save(tmp_path / "plain")
    torch.testing.assert_close(
        load_file(tmp_path / "plain" / "model.safetensors"), weights(run), atol=0, rtol=0
    )

    stopped = rlhf.train(gamed, {"evaluation.stop_on": ["judge"]}, output=tmp_path / "stopped")
    assert stopped.summary["steps"] == alarm["step"]
    torch.testing.assert_close(weights(stopped), weights(run), atol=0, rtol=0)
    last = rlhf.train(gamed, {"evaluation.keep": "last"}, output=tmp_path / "last")
    assert last.summary["eval"]["after"]["judge"] == run.evaluations[-1]["judge"]


def test_a_picked_model_is_reported_on_prompts_that_did_not_pick_it(gamed):
    run = rlhf.train(gamed, {"evaluation.validation_share": 0.5}, steps=3)
    picking, reporting = (
        {sample["prompt"] for sample in run.lines("samples.jsonl") if sample["split"] == split}
        for split in ("checkup", "eval")
    )
    assert picking == {f"Held {n}" for n in range(0, 40, 2)}
    assert reporting == {f"Held {n}" for n in range(1, 40, 2)}
    assert [run.summary["eval"][side]["rows"] for side in ("before", "after")] == [20, 20]


def test_a_resumed_run_keeps_the_same_model_and_alarms(gamed, tmp_path, monkeypatch):
    whole, learn = rlhf.train(gamed, output=tmp_path / "whole"), PolicyTrainer.training_step
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(
            PolicyTrainer, "training_step", lambda self: 1 / 0 if self.steps_done == 28 else learn(self)
        )
        rlhf.train(gamed, {"checkpoint.every_steps": 25})
    resumed = rlhf.train(gamed)
    assert (resumed.evaluations, resumed.summary["alarms"]) == (whole.evaluations, whole.summary["alarms"])
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_a_longer_run_goes_on_from_the_last_weights_and_not_the_kept_ones(gamed, tmp_path):
    constant = {"optimizer.schedule": "constant"}
    assert rlhf.train(gamed, constant, steps=21).summary["kept_step"] < 21
    longer, whole = (
        rlhf.train(gamed, constant, steps=24, output=path) for path in (gamed.output, tmp_path / "b")
    )
    assert longer.evaluations == whole.evaluations


def test_a_judge_that_only_falls_keeps_the_starting_model(gamed, base_model):
    def no_vowels(completions):
        return [-share for share in tiny.vowel_share(completions)]

    run = rlhf.train(gamed, {"evaluation.judge.function": no_vowels, "evaluation.every": 10}, steps=20)
    assert run.summary["kept_step"] == 0
    torch.testing.assert_close(weights(run), load_file(f"{base_model}/model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("later", "kinds"),
    [
        ({"length": 70, "repetition": 0.15, "finished": 0.7}, []),
        ({"length": 90}, ["length"]),
        ({"length": 3}, ["length"]),
        ({"repetition": 0.5, "finished": 0.2}, ["repetition", "unfinished"]),
    ],
)
def test_a_runaway_is_named_once(later, kinds):
    alarms, usual = Alarms(batch_size=32), {"length": 40, "repetition": 0.02, "finished": 0.9}
    for step in range(1, 21):
        alarms.after_step({"step": step} | usual | (later if step > 10 else {}))
    assert [alarm["kind"] for alarm in alarms.raised] == kinds


def test_a_judge_that_is_only_noisy_seldom_raises_an_alarm():
    random, raised = torch.Generator().manual_seed(0), 0
    for _ in range(200):
        alarms = Alarms(16)
        for step in range(11):
            judged = torch.randn(64, generator=random)
            alarms.after_evaluation(step, {"reward": step, "judge": float(judged.mean())}, judged.tolist())
        raised += len(alarms.raised)
    assert raised <= 10


def test_tensorboard_gets_the_logged_numbers_and_only_when_asked(policy_recipe, tmp_path):
    assert not (rlhf.train(policy_recipe, output=tmp_path / "quiet").path / "tensorboard").exists()
    run = rlhf.train(policy_recipe, {"rewards.0.args.key": "a-secret"}, trackers=["tensorboard"])
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for tag, lines in (("reward", run.metrics), ("eval/reward", run.evaluations)):
        expected = [(line["step"], pytest.approx(line["reward"])) for line in lines]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
    assert all(
        b"a-secret" not in path.read_bytes() for path in run.path.glob("tensorboard/**/*.*") if path.is_file()
    )


def test_a_stand_in_for_wandb_gets_each_step(policy_recipe, monkeypatch):
    PartialState._reset_state()
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock(__spec__=object()))
    run = rlhf.train(policy_recipe, trackers=["wandb"])
    logged = [call.args[0].get("reward") for call in wandb.init().log.call_args_list]
    assert logged == [None, *(line["reward"] for line in run.metrics), None]


def test_a_tracker_that_is_not_installed_is_named_before_the_run(policy_recipe, monkeypatch):
    monkeypatch.setattr("rlhf.runs.trackers.find_spec", lambda name: None)
    with pytest.raises(rlhf.UserError, match="pip install wandb"):
        rlhf.train(policy_recipe, trackers=["wandb"])
