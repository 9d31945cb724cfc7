"""The run folder: what a run may write, and what it must leave alone."""

import errno
import json
import resource
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import rlhf
from rlhf import UserError
from rlhf.cli import main
from rlhf.errors import RunFailed
from rlhf.recipe.paths import adapter_base
from rlhf.runs.folder import Run
from rlhf.trainers.base import Trainer
from tests import tiny
from tests.runs.test_resuming import steps_kept, stop_after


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


def test_extending_keeps_the_users_files_and_the_summary_but_no_stale_weights(policy_recipe):
    recipe = policy_recipe | {"lora": {"rank": 2}}
    run = rlhf.train(recipe)
    summary, first = run.summary, weights(run)
    mine = {
        run.path / name: name.encode() for name in ("model/onnx/a.bin", "model/a.gguf", "adapter/notes.txt")
    }
    stale = [
        run.model / name for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json")
    ]
    for path in [*mine, *stale, run.model / "README.md"]:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(mine.get(path, b"edited"))
    stop_after(1, recipe, steps=4)
    assert run.summary == summary and not run.finished
    assert_close(weights(run), first, atol=0, rtol=0)

    assert rlhf.train(recipe, steps=4).summary["steps"] == 4 and run.finished
    assert mine.items() <= contents(run.path).items() and not any(map(Path.exists, stale))
    assert [path.name for path in run.model.glob("step-*")] == ["step-2.README.md"]
    assert "4 steps" in (run.model / "README.md").read_text()
    assert any(not tensor.equal(first[name]) for name, tensor in weights(run).items())


def test_a_copy_of_its_recipe_or_folder_never_writes_to_a_run(policy_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = rlhf.train(policy_recipe)
    before, stored = contents(run.path), run.path / "recipe.yaml"
    assert rlhf.train(shutil.copy(stored, "copy.yaml"), steps=3).path == tmp_path / "runs" / "copy"
    assert rlhf.load_recipe({"extends": str(stored)}).output == str(tmp_path / "runs" / "run")
    assert len(rlhf.train(shutil.copytree(run.path, tmp_path / "twin") / "recipe.yaml", steps=3).metrics) == 3
    assert contents(run.path) == before

    stored.write_text(f"{stored.read_text()}output: {run.path}\n")  # As format 1 wrote it.
    with pytest.raises(UserError, match="still names that run"):
        rlhf.train(shutil.copy(stored, "old.yaml"), steps=3)


@pytest.mark.parametrize("version", [1, 2])
def test_a_moved_project_resumes_evaluates_and_generates(policy_recipe, tmp_path, monkeypatch, version):
    old, new = tmp_path / "old", tmp_path / "elsewhere" / "new"
    shutil.copytree(policy_recipe["model"], old / "base")
    shutil.copy(policy_recipe["data"]["train"], old)
    (old / "mine.py").write_text(
        "import pathlib\nHERE = pathlib.Path(__file__).parent\n"
        "def f(prompts): return [HERE.exists()] * len(prompts)"
    )
    monkeypatch.chdir(old)
    recipe = policy_recipe | {"model": "./base", "data": {"train": "prompts.jsonl"}, "output": "runs/a"}
    recipe |= {"rewards": [{"function": "mine.py:f"}], "lora": {"rank": 2}}
    run = rlhf.train(recipe)
    if version == 1:
        marker = json.loads((run.path / "run.json").read_bytes())
        with (run.path / "recipe.yaml").open("a") as file:
            file.write(f"output: {marker.pop('path')}\n")
        (run.path / "run.json").write_text(json.dumps(marker))
    new.parent.mkdir()
    monkeypatch.chdir(old.rename(new))
    assert rlhf.evaluate("runs/a", samples=1)["prompts"] > 0
    assert main(["generate", "runs/a", "--prompt=One", "--samples=1"]) == 0
    assert adapter_base("runs/a/adapter") == str(new / "base")
    assert len(rlhf.train("runs/a/recipe.yaml", steps=3).metrics) == 3 and not old.exists()
    assert rlhf.load_recipe(Path("runs/a").rename(tmp_path / "alone") / "recipe.yaml").model == str(
        new / "base"
    )


def test_a_log_that_was_cut_short_goes_on_from_its_last_whole_line(policy_recipe):
    log = stop_after(1, policy_recipe).path / "samples.jsonl"
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(lines[0] + lines[1][:20])
    rlhf.train(policy_recipe)
    steps = [json.loads(line)["step"] for line in log.read_bytes().splitlines()]
    assert steps[0] == 0 and set(steps[1:]) == {2}


def test_checkpoints_make_room_for_the_model(policy_recipe, tmp_path, monkeypatch):
    save, run = Trainer.save, Run(tmp_path / "run")

    def fits_beside_one_checkpoint(self, folder):
        save(self, folder)
        if len(steps_kept(run)) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Trainer, "save", fits_beside_one_checkpoint)
    assert rlhf.train(policy_recipe, checkpoint={"every_steps": 1}).finished and steps_kept(run) == [2]
    assert run.checkpoints.give_up_oldest(needed=2**60) is None and steps_kept(run) == [2]
    assert run.checkpoints.give_up_oldest(needed=(run.model / "model.safetensors").stat().st_size).step == 2


def test_a_disk_that_is_full_from_the_start_is_a_message(policy_recipe):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(RunFailed, match=r"Cannot write to .*run: File too large"):
            rlhf.train(policy_recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert rlhf.train(policy_recipe).finished
