"""`rlhf compare`: equal footing, failures, resuming and tuning."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import rlhf
from rlhf.cli import main
from rlhf.core.advantages import MonteCarlo
from rlhf.experiments.baselines import gradient_noise
from rlhf.experiments.jobs import plan_slots
from rlhf.experiments.variants import folder_name, plan_variants
from rlhf.recipe.yaml_text import to_yaml
from rlhf.runs.folder import Run
from tests import tiny

QUICK = {"variance_rollouts": 0, "best_of": 0}
FLAKY = """
import os, pathlib
def reward(completion_ids):
    if pathlib.Path(__file__).with_name("broken").exists():
        os.kill(os.getpid(), 9)
    return [sum(ids) / 100 for ids in completion_ids]
"""


@pytest.fixture
def recipe(policy_recipe):
    """With a function, so that its runs stay in this process."""
    return policy_recipe | {"rewards": [{"function": tiny.vowel_share}], "batch_size": 8}


def fails(key):
    raise KeyError


def runs_of(folder):
    return {(run["variant"], run["seed"]): Run(folder.path / run["folder"]) for run in folder.result["runs"]}


def test_variants_get_equal_samples_and_a_seeds_prompts_in_one_order(recipe):
    variants = {"ppo": {}, "rloo": {"algorithm": {"name": "rloo"}}, "small": {"batch_size": 4}}
    folder = rlhf.compare(recipe, variants=variants, epochs=6, seeds=2, **QUICK)
    spent = {own["variant"]: own["spent"] for own in folder.result["variants"]}
    assert [(own["samples"], own["prompts"], own["updates"]) for own in spent.values()] == [
        (32, 32, 8),
        (32, 8, 4),
        (32, 32, 16),
    ]
    order = {
        key: [sample["prompt"] for sample in run.lines("samples.jsonl", b'"train"')]
        for key, run in runs_of(folder).items()
    }
    assert order["ppo", 0] == order["small", 0] != order["ppo", 1]
    assert order["rloo", 1][::4] == order["ppo", 1][:8]
    for line, run in zip(folder.result["runs"], runs_of(folder).values(), strict=True):
        assert (line["status"], line["final"]) == ("finished", run.summary["eval"]["after"]["reward"])


def test_only_a_variant_that_sets_its_length_leaves_the_budget(recipe):
    variants = plan_variants(
        recipe, {"variants": {"small": {"batch_size": 4}, "long": {"steps": 50}}}, [], {}
    )
    assert [variant.steps for variant in variants.values()] == [4, 50]


def test_what_gets_shared_holds_no_folder_or_secret(recipe, tmp_path):
    broken = {"rewards": [{"function": fails, "args": {"key": "a-secret"}}]}
    folder = rlhf.compare(recipe, variants={"sound": {}, "broken": broken}, seeds=1, **QUICK)
    for text in (folder.report.read_text("utf-8"), json.dumps(folder.result)):
        assert (
            "test_comparison.py" in text and "a-secret" not in text and os.path.split(__file__)[0] not in text
        )


def test_a_seed_gives_every_algorithm_the_same_starting_weights():
    variants = plan_variants("cartpole-ppo-clip", {"seed": 3}, ["reinforce", "a2c", "ppo-penalty"], {})
    first, *others = (rlhf.trainer(variant).policy.state_dict() for variant in variants.values())
    torch.testing.assert_close(others, [first] * 2, atol=0, rtol=0)


def test_learning_beats_standing_still_and_tuning_finds_it_on_other_seeds(recipe, tmp_path):
    recipe |= {"steps": 12, "batch_size": 32}
    result = rlhf.compare(recipe, sweep={"optimizer.lr": [0, 1e-2]}, seeds=4, threshold=0.8, **QUICK).result
    assert [(test["measure"], test["winner"]) for test in result["tests"]] == [("final", "lr=0.01")]
    assert [own["to_threshold"]["reached"] for own in result["variants"]] == [0, 4]

    folder = rlhf.compare(
        recipe, tune_lr=[1e-6, 1e-2], tune_seeds=1, seeds=1, output=tmp_path / "tuned", **QUICK
    )
    assert runs_of(folder)["ppo-clip", 0].identity["optimizer"]["lr"] == 1e-2
    assert {Run(path.parent).identity["seed"] for path in folder.path.glob("tuning/**/run.json")} == {1000}


def test_equal_kl_is_read_between_evaluations_and_other_rewards_are_not_ranked(recipe):
    variants = {
        "slow": {"optimizer.lr": 2e-3},
        "fast": {"optimizer.lr": 1e-2},
        "paid": {"rewards.0.weight": 9},
    }
    folder = rlhf.compare(recipe, {"evaluation.every": 3}, variants=variants, steps=9, seeds=2, **QUICK)
    result, runs = folder.result, runs_of(folder)
    level = min(max(line["reference_kl"] for line in run.evaluations) for run in runs.values())
    lines = runs["fast", 0].evaluations
    at = next(index for index, line in enumerate(lines) if line["reference_kl"] >= level)
    (x0, y0), (x1, y1) = ((line["reference_kl"], line["reward"]) for line in lines[at - 1 : at + 1])
    assert result["equal_kl"] == level
    assert result["runs"][2]["at_equal_kl"] == pytest.approx(y0 + (y1 - y0) * (level - x0) / (x1 - x0))
    assert {(test["first"], test["second"]) for test in result["tests"]} == {("slow", "fast")}
    assert "scored in different ways" in folder.report.read_text("utf-8")


def test_a_killed_run_shows_as_failed_and_only_it_runs_again(policy_recipe, tmp_path, capsys):
    (tmp_path / "flaky.py").write_text(FLAKY)
    (tmp_path / "broken").touch()
    variants = {"sound": {}, "flaky": {"rewards.0.function": "flaky.py:reward"}}
    (tmp_path / "grid.yaml").write_text(to_yaml(policy_recipe | {"variants": variants}))
    words = ["compare", str(tmp_path / "grid.yaml"), "--seeds=1", "--best_of=0", "--variance_rollouts=0"]
    stored = tmp_path / "run-compare" / "comparison.json"
    assert main(words) == 1
    sound, flaky = json.loads(stored.read_text())["runs"]
    assert (sound["status"], flaky["status"], flaky["final"]) == ("finished", "failed", None)
    assert "killed by signal 9" in stored.with_name("report.html").read_text("utf-8")
    assert "1 failed" in capsys.readouterr().out

    (tmp_path / "broken").unlink()
    assert main(words) == 0 and "Runs to do: 1 of 2" in capsys.readouterr().err
    assert json.loads(stored.read_text())["runs"][0]["final"] == sound["final"]
    assert main([*words, "--optimizer.lr=1"]) == 2 and "differs in optimizer.lr" in capsys.readouterr().err


def test_a_stopped_grid_saves_its_running_jobs(tmp_path):
    words = [
        "compare",
        "cartpole-ppo-clip",
        "--seeds=3",
        "--jobs=1",
        "--steps=9000000",
        f"--output={tmp_path}",
    ]
    with subprocess.Popen([sys.executable, "-m", "rlhf", *words], stdout=subprocess.DEVNULL) as grid:
        run, deadline = Run(tmp_path / "runs" / "ppo-clip" / "seed-0"), time.monotonic() + 120
        while not run.metrics and time.monotonic() < deadline:
            time.sleep(0.1)
        os.kill(grid.pid, signal.SIGTERM)
    assert grid.returncode == 143 and run.checkpoints.newest_first()[0].step == run.metrics[-1]["step"]
    assert not run.path.with_name("seed-1").exists()


def test_stages_run_once_for_all_variants(recipe, reward_recipe):
    recipe["rewards"].append({"model": "stage:judge"})
    folder = rlhf.compare(
        recipe, stages={"judge": reward_recipe}, algorithms=["a2c", "rloo"], seeds=1, **QUICK
    )
    assert len(list(folder.path.glob("**/stages/*/summary.json"))) == 1 and not folder.failed


def test_gradient_variance_matches_the_variance_of_explicit_gradients():
    trainer = rlhf.trainer("cartpole-ppo-clip")
    model, rollouts, gradients = trainer.model, list(map(trainer.probe, range(5))), []
    for rollout in rollouts:
        to_go = (rollout.rewards * rollout.action_mask).flip(1).cumsum(1).flip(1)
        gain = (model(rollout, trainer.learner.needs).log_prob * to_go).sum() / len(rollout)
        gradients.append(
            torch.cat([own.flatten() for own in torch.autograd.grad(gain, model.policy.parameters())])
        )
    found = gradient_noise(model, trainer.learner.optimizer, MonteCarlo(1.0, "none"), rollouts)
    assert found.variance == pytest.approx(float(torch.stack(gradients).var(dim=0).sum()), rel=1e-3)


class Doubled(rlhf.Estimator):
    def __call__(self, rollout):
        return rlhf.Estimate(2 * MonteCarlo(0.99, "none")(rollout).advantages)


def test_an_own_estimator_is_measured_on_the_same_rollouts(tmp_path):
    variants = {"ppo": {}, "mine": {"algorithm.advantage": {"use": Doubled}}}
    keys = {"steps": 1000, "eval_episodes": 1, "seeds": 1, "variance_rollouts": 3, "output": tmp_path}
    found = rlhf.compare("cartpole-ppo-clip", variants=variants, **keys).result["gradient_variance"][0][
        "estimators"
    ]
    assert found["Doubled()"]["variance"] == pytest.approx(4 * found["raw returns"]["variance"], rel=1e-3)


def test_each_job_gets_gpus_of_its_own(policy_recipe, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3,5,7")
    slots = plan_slots([rlhf.load_recipe(policy_recipe, processes=2)], runs=9, jobs=None)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["1,3", "5,7"]


def test_labels_become_distinct_folders_inside_the_output():
    names = [folder_name(label) for label in ["ppo", "PPO", "../ppo", "..", "", "λ=0", "μ=0"]]
    assert len(set(names)) == 7 and not any(set(name) & set("./") for name in names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algorithms=ppo-clip,grpo"], "In the variant grpo"),
        (["--algorithms=a2c,a2c"], "given twice"),
        (["--sweep", "algorithm.lambda=0,1"], "Did you mean algorithm.gae_lambda"),
        (["--sweep", "seed=1,2"], "all variants must share"),
        (["--sweep", "steps"], "Cannot read --sweep"),
        (["--seeds=1001"], "seeds:"),
        (["--output=."], "not a comparison"),
    ],
)
def test_faults_are_named_before_anything_runs(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").touch()
    assert main(["compare", "cartpole-ppo-clip", *flags]) == 2 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_a_dry_run_shows_how_swept_lists_differ(tmp_path, capsys):
    sweep = "network.hidden=[8, 8],[16, 8]"
    assert main(["compare", "cartpole-a2c", "--sweep", sweep, "--dry_run", f"--output={tmp_path / 'x'}"]) == 0
    assert "network.hidden.0=16" in capsys.readouterr().out and not (tmp_path / "x").exists()
