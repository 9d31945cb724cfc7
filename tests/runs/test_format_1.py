"""Runs that commit 047fb9d wrote, finished and half done. The archive holds the script that wrote them."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import rlhf
from rlhf.runs.disk import digest
from rlhf.runs.folder import Run
from tests import tiny

LANGUAGE = ["ppo-penalty", "lora", "stages", "grpo", "reward", "sft", "dpo"]
CONTROL = ["cartpole", "td3", "sac", "compatible-dpg"]
GRID = {"algorithms": ["a2c", "ppo-clip"], "seeds": 2, "variance_rollouts": 2}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "format-1")


def assert_ends_as_it_did(run, name):
    released = Run(Path(name, "finished"))
    assert_close(*(load_file(own.model / "model.safetensors") for own in (run, released)), atol=1e-4, rtol=0)
    for key in ("step", "reward", "return", "loss", "reference_kl_coefficient", "trust_region_coefficient"):
        found, expected = ([line.get(key) or 0 for line in own.metrics] for own in (run, released))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert run.summary.get("kept_step") == released.summary.get("kept_step")


@pytest.mark.parametrize("name", [*LANGUAGE, *CONTROL])
def test_a_half_done_run_resumes_to_the_weights_that_the_release_reached(name, capsys):
    assert_ends_as_it_did(rlhf.train(f"{name}.yaml", output=f"{name}/half"), name)
    said = capsys.readouterr().err
    assert "Resuming from the checkpoint" in said and "0.1.0" not in said


def as_if_it_had_read(run, **columns):
    """The release ignored these columns, so with them it would have written this same run."""
    marker = Path(run, "run.json").read_text()
    for file in map(Path, ["pairs.jsonl", "validation.jsonl", "held-out.jsonl"]):
        old = digest(file)
        tiny.write_rows(file, [json.loads(line) | columns for line in file.read_text().splitlines()])
        marker = marker.replace(old, digest(file))
    Path(run, "run.json").write_text(marker)


def test_columns_that_stop_a_new_run_change_nothing_in_an_old_one():
    as_if_it_had_read("dpo/half", article="Some text.", history="unclear", tools=[{"name": "f"}])
    with pytest.raises(rlhf.UserError):
        rlhf.train("dpo.yaml", output="new")
    assert_ends_as_it_did(run := rlhf.train("dpo.yaml", output="dpo/half"), "dpo")
    assert "upgrade" not in run.summary


@pytest.mark.parametrize(("name", "figure"), [("reward", "loss"), ("ppo-penalty", "reward")])
def test_a_resume_names_a_change_in_the_rows_and_measures_the_start_again(name, figure, capsys):
    as_if_it_had_read(f"{name}/half", context="Some text.")
    run = rlhf.train(f"{name}.yaml", output=f"{name}/half")
    assert "From here on, `context` or `passage` joins the prompt." in capsys.readouterr().err
    assert run.summary["upgrade"]["step"] == 2 and "joins the prompt" in run.report.read_text("utf-8")

    keys = {"evaluation.validation_share": 0} if name == "ppo-penalty" else {}
    expected = rlhf.trainer(f"{name}.yaml", keys).evaluate()[figure]
    assert run.summary["eval"]["before"][figure] == pytest.approx(expected)
    assert Run(Path(name, "finished")).summary["eval"]["before"][figure] != pytest.approx(expected)


def test_a_column_can_be_turned_off_to_go_on_as_before():
    as_if_it_had_read("dpo/half", context="Some text.")
    assert_ends_as_it_did(
        rlhf.train("dpo.yaml", {"data.columns": {"context": None}}, output="dpo/half"), "dpo"
    )


@pytest.mark.parametrize("name", ["ppo-penalty", "stages", "grpo", "reward", "cartpole", "sac"])
def test_a_new_run_reaches_those_weights_too(name):
    as_then = {"evaluation.validation_share": 0} if name == "ppo-penalty" else {}
    assert_ends_as_it_did(rlhf.train(f"{name}.yaml", as_then, output="new"), name)


@pytest.mark.parametrize("name", ["ppo-penalty", "stages", "reward", "sft", "frozenlake", "td3"])
def test_a_finished_run_is_left_alone_and_can_be_reported_extended_and_started_from(name):
    run = Run(Path(name, "finished"))
    before, metrics, steps = digest(run.path / "summary.json"), run.metrics, run.summary["steps"]
    rlhf.train(f"{name}.yaml", output=run.path)
    rlhf.train(run.path / "recipe.yaml")
    assert digest(run.path / "summary.json") == before
    assert "<svg" in rlhf.report(run.path).read_text("utf-8")
    assert rlhf.trainer(f"{name}.yaml", start_from=run.path, output=run.path).steps_before == steps

    rlhf.train(f"{name}.yaml", output=run.path, steps=steps + 1)
    assert run.metrics[:-1] == metrics and run.summary["steps"] > steps


def test_its_models_open():
    assert rlhf.evaluate("lora/finished", samples=2)["prompts"] == 6
    for name, figure in (("reward", "accuracy"), ("cartpole", "return")):
        stored = Run(Path(name, "finished")).summary["eval"]["after"][figure]
        assert rlhf.evaluate(f"{name}/finished")["after"][figure] == pytest.approx(stored)


def test_a_comparison_resumes_and_is_reported():
    def finals(result):
        return [(run["variant"], run["seed"], run["final"]) for run in result["runs"]]

    released = json.loads(Path("comparison/finished/comparison.json").read_bytes())
    assert "ppo-clip" in rlhf.report("comparison/finished").read_text("utf-8")
    for output in ("comparison/finished", "comparison/half"):
        assert finals(rlhf.compare("cartpole.yaml", output=output, **GRID).result) == finals(released)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda parts: parts.pop("leash"), "kl_penalty is missing"),
        (lambda parts: parts["leash"][1].clear(), "The kl_penalty in .*: coefficient is missing"),
        (lambda parts: parts["leash"][1].update(beta=1), "beta is unknown"),
        (lambda parts: parts.update(extra=1), "extra is unknown"),
    ],
)
def test_a_missing_or_unknown_part_is_an_error(change, message):
    path = Path("ppo-penalty/half/checkpoints/step-2/state-0.pt")
    change((state := torch.load(path))["parts"])
    torch.save(state, path)
    manifest = json.loads(path.with_name("checkpoint.json").read_bytes())
    manifest["files"][path.name] = digest(path)
    path.with_name("checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(rlhf.UserError, match=message):
        rlhf.train("ppo-penalty.yaml", output="ppo-penalty/half")
