import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import rlhf
from rlhf import UserError
from rlhf.runs.folder import Run
from tests import tiny


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(run):
    return load_file(run.model / "model.safetensors")


def test_the_logs_agree_with_each_other(policy_recipe):
    run = rlhf.train(policy_recipe)
    samples = [json.loads(line) for line in (run.path / "samples.jsonl").read_text().splitlines()]

    def mean(key, step, split):
        values = [row[key] for row in samples if (row["step"], row["split"]) == (step, split)]
        return pytest.approx(sum(values) / len(values))

    assert [line["step"] for line in run.metrics] == [1, 2] and run.metrics[0]["seconds"] > 0
    assert [line["lr"] for line in run.metrics] == [1e-3, 5e-4]
    assert run.metrics[1]["reward"] == run.metrics[1]["reward/mean_id"] == mean("reward", 2, "train")
    assert run.metrics[1]["reference_kl"] == mean("reference_kl", 2, "train")
    assert run.summary["eval"]["before"]["reward"] == mean("reward", 0, "eval")
    assert run.summary["eval"]["after"]["reward"] == mean("reward", 2, "eval")
    card = (run.model / "README.md").read_text()
    assert "ppo-clip" in card and policy_recipe["model"] not in card


def test_the_saved_recipe_repeats_the_run_with_its_stages(policy_recipe, reward_recipe, tmp_path):
    first = rlhf.train(policy_recipe, stages={"judge": reward_recipe}, rewards=[{"model": "stage:judge"}])
    second = rlhf.train(first.path / "recipe.yaml", output=tmp_path / "again")
    assert (second.path / "stages" / "judge" / "model" / "config.json").exists()
    assert_close(weights(second), weights(first), atol=0, rtol=0)


@pytest.mark.parametrize(
    "name", ["notes.txt", "recipe.yaml", "summary.json", "run.json", "model/config.json"]
)
def test_a_folder_that_holds_something_else_is_never_written_to(policy_recipe, name):
    path = Path(policy_recipe["output"], name)
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(UserError, match="holds something that is not a run"):
        rlhf.train(policy_recipe)
    assert contents(policy_recipe["output"]) == {path: b"{}"}


def test_a_finished_run_is_left_as_it_is_and_changes_are_refused_by_name(policy_recipe):
    finished = contents(rlhf.train(policy_recipe).path)
    rlhf.train(policy_recipe, token_budget=7)
    with pytest.raises(UserError, match=r"differs in seed, optimizer\.lr\."):
        rlhf.train(policy_recipe, {"optimizer.lr": 1, "seed": 1})
    tiny.write_rows(Path(policy_recipe["data"]["train"]), [{"prompt": "new"}])
    with pytest.raises(UserError, match=r"differs in data\.train\."):
        rlhf.train(policy_recipe)
    assert contents(policy_recipe["output"]) == finished


def test_after_a_failure_finished_stages_are_skipped_and_the_fixed_code_runs(
    policy_recipe, reward_recipe, tmp_path
):
    code = tmp_path / "mine.py"
    code.write_text("def f(prompts): raise KeyError('typo')")
    recipe = policy_recipe | {"stages": {"judge": reward_recipe}, "rewards": [{"function": f"{code}:f"}]}
    with pytest.raises(UserError, match="KeyError"):
        rlhf.train(recipe)
    stage = contents(tmp_path / "run" / "stages")
    code.write_text("def f(prompts): return [3] * len(prompts)")
    assert rlhf.train(recipe).summary["eval"]["after"]["reward"] == 3
    assert contents(tmp_path / "run" / "stages") == stage


def test_an_interrupted_run_starts_again_and_doubles_no_step(policy_recipe, tmp_path):
    calls = []

    def interrupts_once(completion_ids):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return tiny.mean_id(completion_ids)

    with pytest.raises(KeyboardInterrupt):
        rlhf.train(policy_recipe, rewards=[{"function": interrupts_once}])
    run = rlhf.train(policy_recipe, rewards=[{"function": interrupts_once}])
    assert [line["step"] for line in run.metrics] == [1, 2]
    assert_close(
        weights(run), weights(rlhf.train(policy_recipe, output=tmp_path / "unbroken")), atol=0, rtol=0
    )


def test_a_failure_in_the_last_evaluation_does_not_cost_the_model(policy_recipe, tmp_path):
    calls = []

    def fails_last(completion_ids):
        calls.append(None)
        return tiny.mean_id(completion_ids) if len(calls) < 4 else []

    with pytest.raises(UserError):
        rlhf.train(policy_recipe, rewards=[{"function": fails_last}])
    unbroken = rlhf.train(policy_recipe, output=tmp_path / "unbroken")
    assert_close(weights(Run(tmp_path / "run")), weights(unbroken), atol=0, rtol=0)


def test_a_changed_model_or_reward_module_is_noticed(policy_recipe, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_rewards.py").write_text("def f(prompts): return [1] * len(prompts)")
    first, second = (rlhf.train(policy_recipe, freeze=0.5, seed=n, output=tmp_path / str(n)) for n in (1, 2))
    rlhf.train(policy_recipe, model=first.model, rewards=[{"function": "edited_rewards:f"}])
    (tmp_path / "edited_rewards.py").write_text("def f(prompts): return [2] * len(prompts)")
    with pytest.raises(UserError, match=r"differs in model, rewards\.0\.function\."):
        rlhf.train(policy_recipe, model=second.model, rewards=[{"function": "edited_rewards:f"}])
