import json
import math
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf.cli import main
from rlhf.data.splits import read_prompts
from rlhf.recipe.loading import shipped_recipes
from rlhf.reports.tables import print_samples
from rlhf.runs.progress import progress
from tests import tiny


@pytest.fixture
def recipe_file(tmp_path, policy_recipe):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(policy_recipe))
    return str(tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--help"], 0),
        (["recipes"], 0),
        (["train", "quickstart", "--print_config"], 0),
        (["train", "quickstart", "--stpes=1"], 2),
        (["train", "quickstart", "--data.train=missing.jsonl"], 2),
        (["train", "quickstart", "--model=./missing"], 2),
        (["train", "quickstart", "--rewards.1.function=missing.py:f"], 2),
        (["score", "model", "missing.jsonl"], 2),
    ],
)
def test_answers_and_faults_come_before_torch_is_imported(tmp_path, words, status):
    command = [sys.executable, "-X", "importtime", "-m", "rlhf", *words]
    environment = os.environ | {"PYTHONPATH": str(Path(rlhf.__file__).parents[1])}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == status
    assert " torch\n" not in result.stderr and "Traceback" not in result.stderr
    assert not any(tmp_path.iterdir())


def test_recipes_lists_each_with_its_hardware(capsys):
    assert main(["recipes"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == list(shipped_recipes())
    assert all(line.endswith("GB]") for line in lines)


def test_the_quickstart_runs_on_its_own_data_and_sentiment_ppo_finds_its_reward(
    tmp_path, monkeypatch, base_model, encoder_model, capsys
):
    monkeypatch.chdir(tmp_path)
    data = shipped_recipes()["quickstart"].path.parent / "data"
    short = ["--steps=2", "--batch_size=4", "--data.max_eval_rows=4"]
    stage = [f"--stages.reward.{flag[2:]}" for flag in [*short, f"--model={encoder_model}"]]
    assert main(["train", "quickstart", f"--model={base_model}", *short, *stage]) == 0
    pairs, prompts = (f"--data.train={data}/cheerful-{kind}-train.jsonl" for kind in ("pairs", "prompts"))
    assert main(["train", "sentiment-reward", f"--model={encoder_model}", pairs, *short]) == 0
    assert main(["train", "sentiment-ppo", f"--model={base_model}", prompts, *short]) == 0
    evaluated = read_prompts(rlhf.load_recipe("quickstart", {"data.max_eval_rows": 4}).data).eval
    assert evaluated[0].prompt.split()[0] in capsys.readouterr().out


def test_score_prints_a_line_for_each_row(chat_reward_model, tmp_path, capsys):
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "q", "completion": "b" * 300},
        {"prompt": "q", "completion": "b"},
    ]
    assert main(["score", chat_reward_model, tiny.write_rows(tmp_path / "rows.jsonl", rows)]) == 0
    out, err = capsys.readouterr()
    a, b = rlhf.RewardModel.load(chat_reward_model).score(["q", "q"], ["a", "b"])
    expected = [
        {"chosen": a, "rejected": b, "probability": 1 / (1 + math.exp(b - a))},
        {"score": None},
        {"score": b},
    ]
    assert [json.loads(line) for line in out.splitlines()] == [
        pytest.approx(row, abs=1e-5) for row in expected
    ]
    assert "1 of 3 rows do not fit" in err


def test_generate_shows_the_starting_and_the_tuned_model(policy_recipe, capsys):
    rewards = [{"function": lambda completions: [text.count("Z") for text in completions]}]
    run = rlhf.train(policy_recipe, {"optimizer.lr": 1e-2}, rewards=rewards, steps=40, batch_size=64)
    capsys.readouterr()
    assert main(["generate", str(run.path), "--prompt", "One", "--samples", "2"]) == 0
    rows = [line.split("│") for line in capsys.readouterr().out.splitlines() if "One" in line]
    assert len(rows) == 2 and all("ZZZ" not in row[2] and "ZZZ" in row[3] for row in rows)


def test_a_model_that_is_not_there_is_a_users_error(recipe_file, tmp_path, capsys):
    assert main(["train", recipe_file, "--model=nobody/nothing"]) == 2
    assert "Cannot load the model 'nobody/nothing'" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


class LeavesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("damage", ["pickle", "remote code", "no tokenizer", "truncated"])
def test_a_model_that_cannot_be_loaded_safely_is_refused(recipe_file, base_model, tmp_path, damage):
    folder, evidence = Path(shutil.copytree(base_model, tmp_path / "model")), tmp_path / "code-ran"
    if damage == "pickle":
        (folder / "model.safetensors").unlink()
        (folder / "pytorch_model.bin").write_bytes(pickle.dumps(LeavesAFile(evidence), protocol=2))
    elif damage == "remote code":
        (folder / "own.py").write_text(f"open({str(evidence)!r}, 'w')")
        (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    elif damage == "no tokenizer":
        for path in folder.glob("tokenizer*"):
            path.unlink()
    else:
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:500])
    assert main(["train", recipe_file, f"--model={folder}"]) == 2
    assert not evidence.exists()


def test_a_models_text_is_neither_markup_nor_an_escape_sequence(capsys):
    sample = {"prompt": "[/bold]", "completion": "\x1b[2J[red]x\r"}
    print_samples([sample], [sample])
    out = capsys.readouterr().out
    assert "[/bold]" in out and r"\x1b[2J[red]x" in out and "\x1b" not in out


def test_without_a_terminal_progress_is_plain_lines(capsys):
    with progress(done=0, steps=100) as show:
        show({"step": 1, "seconds": 2.0, "tokens": 3000, "reward": 0.5, "reference_kl": 1.25})
    assert capsys.readouterr().err == "step 1/100  reward +0.50  KL 1.25  1,500 tok/s  0:03:18 left\n"
    with progress(done=0, steps=100_000) as show:
        show({"step": 1000, "seconds": 0.5, "return": -12.34})
    assert capsys.readouterr().err == "step 1000/100000  return -12.3  2,000 steps/s  0:00:50 left\n"


def test_score_reads_your_own_column_names(encoder_model, tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("ask,said\nq,007\n")
    assert (
        main(
            [
                "score",
                encoder_model,
                str(tmp_path / "mine.csv"),
                "--data.columns={prompt: ask, completion: said}",
            ]
        )
        == 0
    )
    assert [json.loads(capsys.readouterr().out)["score"]] == rlhf.RewardModel.load(encoder_model).score(
        ["q"], ["007"]
    )
