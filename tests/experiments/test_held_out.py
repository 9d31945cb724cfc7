"""`rlhf eval` calls rows held-out only if they did not train or pick the model, whatever its flags say."""

import shutil
from pathlib import Path

import pytest

import rlhf
from rlhf.cli import main
from rlhf.data.splits import read_examples
from rlhf.recipe.data import DataSettings
from tests import tiny

SCORED = []
PROMPTS = [f"p{number}" for number in range(60)]


def recording(prompts):
    SCORED.extend(prompts)
    return [0.0] * len(prompts)


def evaluated(run, overrides=None, data=None):
    """The result's kind of rows, and the prompts that reached the reward."""
    SCORED.clear()
    keys = {"rewards": [{"function": recording}], "generation.max_new_tokens": 2} | (overrides or {})
    result = rlhf.evaluate(run.path, keys, data, samples=1)
    return result["held_out"], {
        prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in SCORED
    }


def logged(run, split):
    return {sample["prompt"] for sample in run.lines("samples.jsonl") if sample["split"] == split}


def write(path, prompts):
    return tiny.write_rows(path, [{"prompt": text, "topic": text[-1]} for text in prompts])


@pytest.fixture
def recipe(policy_recipe, tmp_path):
    """One step, which trains on every prompt that is not held out."""
    data = {"train": write(tmp_path / "all.jsonl", PROMPTS), "held_out": 0.3}
    return policy_recipe | {"data": data, "steps": 1, "batch_size": 60, "generation": {"max_new_tokens": 2}}


def test_no_flag_turns_training_prompts_into_held_out_ones(recipe, tmp_path, capsys):
    run = rlhf.train(recipe)
    trained = logged(run, "train")
    held = set(PROMPTS) - trained
    assert evaluated(run) == evaluated(run, data=recipe["data"]["train"]) == (True, held)
    for flags in ({"data.held_out": 0.9}, {"data.held_out": 0}, {"data.split_by": "topic"}):
        is_held_out, prompts = evaluated(run, flags)
        assert is_held_out and prompts <= held
    assert evaluated(run, data=write(tmp_path / "mixed.jsonl", ["new", *trained])) == (True, {"new"})

    copy = write(tmp_path / "copy.jsonl", trained)
    assert evaluated(run, data=copy) == (False, trained)
    assert f"{len(trained)} training prompts" in run.report.read_text("utf-8")

    write(tmp_path / "all.jsonl", ["another file"])
    assert evaluated(run, data=tmp_path / "mixed.jsonl") == (True, {"new"})
    (run.path / "samples.jsonl").unlink()
    capsys.readouterr()
    assert main(["eval", str(run.path), "--data", copy, "--samples=1"]) == 0
    printed = capsys.readouterr().out
    assert "held-out" not in printed and "not known" in printed


def test_what_an_earlier_stage_trained_on_is_not_held_out(policy_recipe, base_model, tmp_path):
    examples = tiny.write_rows(tmp_path / "sft.jsonl", [{"prompt": "seen", "completion": "it"}])
    sft = {"task": "sft", "model": base_model, "data": {"train": examples}, "steps": 1, "precision": "fp32"}
    run = rlhf.train(policy_recipe, stages={"sft": sft}, model="stage:sft", steps=1)
    assert evaluated(run, data=write(tmp_path / "new.jsonl", ["seen", "One", "new"])) == (True, {"new"})


def test_an_sft_run_is_evaluated_on_the_dialogues_that_it_held_out(chat_model, tmp_path):
    def dialogue(text):
        said = [text, "a", f"{text} again", "b"]
        return [
            {"role": role, "content": turn}
            for role, turn in zip(["user", "assistant"] * 2, said, strict=True)
        ]

    rows = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": dialogue(text)} for text in PROMPTS])
    keys = {"task": "sft", "model": chat_model, "data": {"train": rows, "held_out": 0.2}, "steps": 1}
    run = rlhf.train(keys, precision="fp32", output=tmp_path / "run")
    held = {row.prompt[0]["content"] + " again" for row in rlhf.trainer(keys).dataset.eval}
    assert evaluated(run) == (True, held)
    assert evaluated(run, data=shutil.move(rows, tmp_path / "moved.jsonl")) == (True, held)


def test_prompts_that_picked_the_model_are_left_out_or_named(recipe, tmp_path):
    judge = {"function": f"{tiny.__file__}:vowel_share"}
    run = rlhf.train(recipe, evaluation={"judge": judge, "validation_share": 0})
    assert "validation rows" in run.report.read_text("utf-8")
    assert rlhf.evaluate(run.path, samples=1)["picked_the_model"]
    assert "validation prompts ×" in run.report.read_text("utf-8")
    assert evaluated(run, data=write(tmp_path / "more.jsonl", [*PROMPTS, "new"])) == (True, {"new"})


def test_a_reward_model_is_tested_only_on_pairs_that_it_did_not_train_on(reward_recipe, tmp_path):
    pairs = [{"prompt": text, "chosen": "a", "rejected": "b"} for text in PROMPTS]
    data = {"train": tiny.write_rows(tmp_path / "all.jsonl", pairs), "held_out": 0.2}
    run = rlhf.train(reward_recipe | {"data": data})
    held = run.summary["eval"]["after"]["rows"]
    for flags in ({"data.held_out": 0.8}, {"data.eval": data["train"]}):
        after = rlhf.evaluate(run.path, flags)["after"]
        assert (after["held_out"], after["rows"]) == (True, held)

    tiny.write_rows(Path(data["train"]), pairs[::2] * 2)
    assert rlhf.evaluate(run.path)["after"]["held_out"] is None


def test_a_runs_own_figures_leave_out_what_its_starting_model_was_trained_on(recipe, base_model, tmp_path):
    examples = tiny.write_rows(
        tmp_path / "sft.jsonl", [{"prompt": text, "completion": "a"} for text in PROMPTS]
    )
    sft = {"task": "sft", "model": base_model, "data": {"train": examples, "held_out": 0.15}, "steps": 1}
    run = rlhf.train(recipe, stages={"sft": sft}, model="stage:sft", batch_size=2)
    unseen = {row.prompt for row in read_examples(DataSettings(**sft["data"])).eval}
    assert logged(run, "eval") == unseen and run.summary["eval"]["after"]["held_out"]

    later = rlhf.trainer(recipe, {"data.held_out": 0.6}, model=str(run.model), output=tmp_path / "later")
    assert later.evaluate()["rows"] == len(unseen)
    sft["data"]["held_out"] = 0
    run = rlhf.train(recipe, stages={"sft": sft}, model="stage:sft", batch_size=2, output=tmp_path / "all")
    assert run.summary["eval"]["after"]["held_out"] is False


def test_a_run_whose_extension_was_stopped_is_evaluated_as_it_finished(recipe, monkeypatch, capsys):
    run = rlhf.train(recipe, batch_size=2)
    expected = evaluated(run)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rlhf.trainers.policy.PolicyTrainer.training_step", lambda _: 1 / 0)
        rlhf.train(recipe, batch_size=2, steps=2)
    assert not run.finished and evaluated(run) == expected
    assert "its model of step 1" in capsys.readouterr().err
