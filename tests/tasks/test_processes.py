"""Real processes on the CPU, started as a user would start them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import rlhf
from rlhf.runs.folder import Run

CASES = {
    "reward": ("reward", {"lora": {"rank": 2}}),
    # Minibatches this small leave a process with no rows in some of them.
    "ppo": (
        "policy",
        {"algorithm": {"name": "ppo-penalty", "minibatches": 3}, "reference_kl": {"target": 1}},
    ),
    # The middle group is split between the processes.
    "grpo": ("policy", {"algorithm": {"name": "grpo", "group_size": 3}, "batch_size": 9}),
}


@pytest.mark.parametrize(("task", "changes"), CASES.values(), ids=CASES)
def test_two_processes_reach_the_weights_of_one(request, tmp_path, task, changes):
    recipe = request.getfixturevalue(f"{task}_recipe") | {"batch_size": 5, "steps": 3} | changes
    recipe["optimizer"]["eps"] = 1e-4  # With less, Adam turns rounding in a zero gradient into a full step.
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone"]
    command = ["--local-addr=127.0.0.1", "-m", "rlhf", "train", "recipe.yaml", "--output=two"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": str(Path(rlhf.__file__).parents[1])}
    subprocess.run(launcher + command, cwd=tmp_path, env=environment, check=True, timeout=300)

    one, two = rlhf.train(recipe), Run(tmp_path / "two")
    assert two.summary["hardware"]["processes"] == 2
    assert_close(*(load_file(run.model / "model.safetensors") for run in (two, one)), atol=3e-5, rtol=0)
    for ours, expected in zip(two.metrics, one.metrics, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, abs=1e-4, rel=1e-3)
