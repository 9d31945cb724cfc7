"""`rlhf eval`: its estimators against enumeration, and the command against plain `transformers`."""

import json
import runpy
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import rlhf
from rlhf.cli import main
from rlhf.experiments.evaluation import eval_recipe
from rlhf.experiments.statistics import best_of_n, diversity, pass_at, summarise, win_rate
from rlhf.hub import pinned_revisions
from tests import tiny

SEEN = []


def has_a_vowel(completions, completion_ids):
    SEEN.append(completion_ids)
    return [float(share > 0) for share in tiny.vowel_share(completions)]


@given(st.lists(st.integers(-99, 99), min_size=1, max_size=7, unique=True), st.data())
def test_best_of_n_and_pass_at_k_are_means_over_all_subsets(rewards, data):
    n, rewards = data.draw(st.integers(1, len(rewards))), np.array([rewards], float)
    subsets = list(combinations(rewards[0], n))
    assert best_of_n(rewards, np.sin(rewards), n)[0] == pytest.approx(
        np.mean([np.sin(max(own)) for own in subsets])
    )
    assert pass_at(rewards > 0, n)[0] == pytest.approx(np.mean([max(own) > 0 for own in subsets]))


def test_ties_are_half_wins_and_unscored_completions_do_not_count():
    assert win_rate(np.array([[1, 2, np.nan]]), np.array([[2, 3, 0]]))[0] == pytest.approx(3.5 / 6)
    assert diversity([[1, 2, 3], [1, 2, 4]]) == 3 / 4


def test_pass_at_k_names_its_score_and_best_of_n_keeps_prompts_with_unscored_completions():
    parts = {"reward/format": np.ones((2, 2)), "reward/right": np.array([[0.0, 1], [0, 0]])}
    found = summarise(None, parts | {"reward": sum(parts.values())}, None)["after"]
    assert (found["pass@2 by reward/format"]["mean"], found["pass@2 by reward/right"]["mean"]) == (1, 0.5)
    rewards = np.array([[1, np.nan, 3]])
    assert best_of_n(rewards, rewards, 3) == [3]


def test_intervals_count_prompts_and_not_their_samples():
    before = {"reward": np.repeat([[0.0], [2.0], [4.0]], 50, axis=1)}
    found = summarise(before, {"reward": before["reward"] + [[1], [1.1], [0.9]]}, passing=2.5)
    assert found["before"]["reward"]["high"] == pytest.approx(2 + 4.3027 * 2 / 3**0.5, abs=1e-3)
    assert found["change"]["reward"]["low"] == pytest.approx(1 - 4.3027 * 0.1 / 3**0.5, abs=1e-3)
    assert found["after"]["pass@50"]["mean"] == pytest.approx(2 / 3)


@pytest.fixture
def run(policy_recipe):
    changes = {
        "rewards.0.function": f"{__file__}:has_a_vowel",
        "optimizer.lr": 1e-2,
        "generation.temperature": 0.8,
    }
    return rlhf.train(policy_recipe, changes, steps=15, batch_size=16)


def test_it_shows_a_real_gain_with_the_exact_kl(run, base_model, tmp_path):
    SEEN.clear()
    prompts = ["ab", "cde", "f", "ghij"]
    data = tiny.write_rows(tmp_path / "new.jsonl", [{"prompt": text} for text in prompts])
    result = rlhf.evaluate(run.path, {"rewards.0.function": has_a_vowel}, data, samples=6)
    assert (result["prompts"], result["held_out"]) == (4, True)
    assert result["change"]["reward"]["low"] > 0 and result["win_rate"]["reward"]["low"] > 0.5
    assert result["after"]["pass@1"]["mean"] == pytest.approx(result["after"]["reward"]["mean"])
    assert result["best_of_n"][-1]["reward"]["mean"] == pytest.approx(result["before"]["pass@6"]["mean"])

    models, kls = [AutoModelForCausalLM.from_pretrained(name) for name in (run.model, base_model)], []
    for index, completion in enumerate(SEEN[-1]):
        ids = tiny.make_tokenizer().encode(prompts[index // 6])
        with torch.no_grad():
            new, old = (tiny.plain_log_softmax(model, ids, completion, 0.8) for model in models)
        kls.append(float((new.exp() * (new - old)).sum()))
    assert result["after"]["kl"]["mean"] == pytest.approx(np.mean(kls), rel=1e-4)
    assert json.loads((run.path / "eval.json").read_text()) == result
    assert "better than the starting model" in run.report.read_text("utf-8")


def test_a_plain_model_against_itself_is_not_shown_to_differ(base_model, policy_recipe, capsys):
    words = ["eval", base_model, "--data", policy_recipe["data"]["train"], "--generation.max_new_tokens=5"]
    assert main([*words, "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["after"]) == {
        "length",
        "finished",
        "repetition",
        "diversity",
    }
    assert main([*words, "--against", base_model, f"--rewards.0.function={tiny.__file__}:mean_id"]) == 0
    printed = capsys.readouterr().out
    assert (
        f"not shown to differ from {Path(base_model).name}, and behind" in printed
        and "(50% to 50%)" in printed
    )
    assert not list(Path(base_model).glob("eval.json"))


def test_it_works_after_the_training_data_has_gone(run, policy_recipe, tmp_path):
    moved = shutil.move(policy_recipe["data"]["train"], tmp_path / "moved.jsonl")
    assert rlhf.evaluate(run.model, data=moved, samples=1)["prompts"] == 5


def test_reward_models_and_control_policies_get_their_runs_own_figures(reward_recipe, tmp_path):
    runs = {
        "loss": rlhf.train(reward_recipe),
        "return": rlhf.train("cartpole-ppo-clip", steps=3000, eval_episodes=10, output=tmp_path / "control"),
    }
    for key, run in runs.items():
        result = rlhf.evaluate(run.path)
        for side in ("before", "after"):
            assert result[side][key] == pytest.approx(run.summary["eval"][side][key], abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "give it prompts with --data"), (["--data=x.txt", "--generation.temperatur=1"], "Did you mean")],
)
def test_faults_are_named(base_model, capsys, flags, message):
    assert main(["eval", base_model, *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_script_can_evaluate_the_run_that_its_own_function_rewarded(policy_recipe, tmp_path):
    lines = [
        "import rlhf",
        "def one(completions): return [1.0] * len(completions)",
        f"run = rlhf.train({policy_recipe!r}, rewards=[{{'function': one}}])",
        "result = rlhf.evaluate(run.path, samples=1)",
    ]
    (script := tmp_path / "script.py").write_text("\n".join(lines))
    assert runpy.run_path(str(script))["result"]["after"]["reward"]["mean"] == 1


def test_evaluation_and_generation_keep_the_runs_date_and_hub_revisions(policy_recipe):
    run = rlhf.train(policy_recipe)
    record = json.loads((run.path / "run.json").read_text())
    record |= {"date": "2020-02-03", "revisions": {"some/model": "a" * 40}}
    (run.path / "run.json").write_text(json.dumps(record))
    assert str(eval_recipe(run.path, {}).chat.date) == "2020-02-03"
    assert pinned_revisions() == record["revisions"]
    eval_recipe(policy_recipe["model"], {})
    assert pinned_revisions() == {}
