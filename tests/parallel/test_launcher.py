"""`--processes`, and what launchers may ask for."""

import signal
import time
from pathlib import Path

import pytest
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from safetensors.torch import load_file

import rlhf
from rlhf import UserError
from rlhf.parallel.process_group import check_launcher, launcher_asks_for_fsdp
from rlhf.runs.folder import Run
from tests.launching import ROOT, finish, start

OWN = Path(__file__).parents[1] / "custom_code.py"


def train(recipe, folder, *flags):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return start("-m", "rlhf", "train", folder / "recipe.yaml", *flags)


def test_sigterm_to_the_launcher_saves_on_all_processes(policy_recipe, tmp_path):
    process, run = train(policy_recipe, tmp_path, "--processes=2", "--steps=100000"), Run(tmp_path / "run")
    while process.poll() is None and not run.has_steps:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    said = finish(process, 143)
    (checkpoint,) = run.checkpoints.newest_first()
    assert (checkpoint.step, checkpoint.manifest().processes) == (len(run.metrics), 2)
    assert f"Stopped after step {checkpoint.step}" in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [("raise", 2, "ValueError: the real cause"), ("kill", 1, "Process 1 was killed by SIGKILL")],
)
def test_when_one_process_fails_all_stop_with_its_error(policy_recipe, tmp_path, how, status, message):
    rewards = [{"function": f"{OWN}:fails_on_second_process", "args": {"how": how}}]
    said = finish(train(policy_recipe | {"rewards": rewards}, tmp_path, "--processes=2"), status)
    assert message in said.splitlines()[-1] and said.count("error") == 1 and "Traceback" not in said


@pytest.mark.parametrize(
    ("environment", "changes", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, {}, "DeepSpeed"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, {}, "FSDP version 1"),
        ({"ACCELERATE_USE_FSDP": "true"}, {"sharding": "ddp"}, "asks for FSDP"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {}, "a precision other than"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, {}, "the recipe for fp32"),
        ({"ACCELERATE_MIXED_PRECISION": "no", "MASTER_ADDR": "127.0.0.1"}, {}, "but has started one"),
        ({"WORLD_SIZE": "2"}, {"processes": 3}, "the launcher has started 2"),
        ({}, {"processes": 2, "rewards": [{"function": lambda prompts: []}]}, "at the top level of a file"),
    ],
)
def test_a_mode_that_is_not_supported_is_refused(policy_recipe, monkeypatch, environment, changes, message):
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(UserError, match=message):
        rlhf.train(policy_recipe | changes)


@pytest.mark.parametrize("config", sorted(ROOT.glob("recipes/launch/*.yaml")), ids=lambda path: path.stem)
def test_each_shipped_accelerate_config_asks_for_a_supported_mode(policy_recipe, monkeypatch, config):
    arguments = launch_command_parser().parse_args(["--config_file", str(config), "-m", "rlhf"])
    for key, value in prepare_multi_gpu_env(_validate_launch_command(arguments)[0]).items():
        monkeypatch.setenv(key, value)
    check_launcher(rlhf.load_recipe(policy_recipe))
    assert launcher_asks_for_fsdp() == ("fsdp" in config.stem)


def test_a_nan_gradient_on_one_process_is_skipped_on_all(policy_recipe, base_model):
    objective = {"use": f"{OWN}:NanOnSecondProcess"}
    run = rlhf.train(policy_recipe, {"algorithm.objective": objective}, processes=2)
    assert [line["skipped_updates"] for line in run.metrics] == [1, 1]
    saved, start = (load_file(f"{folder}/model.safetensors") for folder in (run.model, base_model))
    assert all(saved[name].equal(start[name]) for name in start)
