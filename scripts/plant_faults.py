"""Show that the tests can fail: plant one fault at a time in a copy, and print the first test to catch it."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["tests/core", "tests/control", "tests/trainers/test_control.py", "tests/trainers/test_policy.py"]
# What it is, the file, the right text and the wrong text.
FAULTS = [
    (
        "The score function's sign is flipped",
        "core/objectives.py",
        '": -probability_ratio',
        '": probability_ratio',
    ),
    (
        "GAE takes the value of the same state, not the next",
        "core/returns.py",
        "float()), 1)",
        "float()), 0)",
    ),
    ("The action mask is dropped from returns", "core/returns.py", "torch.where(acted, terms, 0)", "terms"),
    ("PPO-Clip takes the larger term", "core/objectives.py", "-torch.minimum(", "-torch.maximum("),
    ("RLOO leaves its own reward in", "core/advantages.py", "size - rollout.weights", "size"),
    (
        "The mean baseline leaves its own row in",
        "core/advantages.py",
        "all_reduce_sum(sums) - sums",
        "all_reduce_sum(sums)",
    ),
    (
        "The KL penalty in the loss is a bare log ratio",
        "core/kl.py",
        "(ratio * distance - ratio + 1)",
        "distance",
    ),
    (
        "The KL's arguments are swapped",
        "control/policy.py",
        'kl_to_old == "new-old"',
        'kl_to_old != "new-old"',
    ),
    ("A time limit is terminal", "control/policy.py", "ends & ~terminated", "ends & ~ended"),
    ("A reset counts as a transition", "control/environments.py", "else ~ended", "else acted"),
    ("Target noise is shared by the batch", "control/off_policy.py", "randn(actions.shape,", "randn(1,"),
    ("The target takes the higher critic", "control/off_policy.py", "actions).amin(", "actions).amax("),
    ("The tanh correction is dropped", "control/actions.py", " - _log_tanh_slope(samples).sum(dim=-1)", ""),
    ("The compatible critic uses a, not a − μ", "control/compatible.py", " - mu.detach()", ""),
]


def first_failure(file: str, right: str, wrong: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("rlhf", "tests", "recipes", "reward_models"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "rlhf", file)
        source = path.read_text("utf-8")
        assert source.count(right) == 1, f"{file} must hold {right!r} exactly once"
        path.write_text(source.replace(right, wrong), "utf-8")
        tests = TESTS[1:] if file.startswith("control/") else TESTS
        command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", *tests]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    found = re.search(r"^FAILED \S+::(\w+)", output, re.MULTILINE)
    return f"`{found[1]}`" if found else "NOT CAUGHT"


if __name__ == "__main__":
    print("| fault | first test to fail |\n|---|---|")
    for title, *change in FAULTS:
        print(f"| {title} | {first_failure(*change)} |", flush=True)
