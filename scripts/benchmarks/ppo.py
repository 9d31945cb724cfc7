"""Time a PPO step beside TRL 1.12's, on the same prompts. Start it with scripts/benchmark."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean

import torch

from rlhf.data.layouts import prompt_row
from rlhf.data.order import batch_rows
from rlhf.data.splits import read_rows
from rlhf.lm.hardware import compute_dtype, default_device
from rlhf.lm.loading import load_tokenizer
from rlhf.lm.rendering import Renderer
from rlhf.recipe.schema import ChatSettings

HERE = Path(__file__).parent
WORK = {
    "batch_size": 16,
    "prompt_tokens": 128,
    "new_tokens": 48,
    "epochs": 2,
    "lr": 3e-6,
    "kl_coefficient": 0.05,
}
# The product sets these for itself, so the peer gets them too.
PEER_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


@dataclass
class Side:
    name: str
    script: str
    flags: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    rounds: list[list[float]] = field(default_factory=list)
    """For each round, the seconds to the end of the first step, and then each later step's."""
    peak_gib: float = 0

    def run(self, work: Path, precision: str) -> None:
        command = [sys.executable, HERE / self.script, work, "--precision", precision, *self.flags]
        started = time.time()
        done = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{self.name} failed:\n{done.stderr}")
        result = json.loads(done.stdout.splitlines()[-1])
        self.rounds.append([end - start for start, end in pairwise([started, *result["step_ends"]])])
        self.peak_gib = max(self.peak_gib, result["peak_gib"])
        print(f"{self.name}: {', '.join(f'{seconds:.1f}' for seconds in self.rounds[-1])} s", file=sys.stderr)

    @property
    def steady(self) -> list[float]:
        return [seconds for times in self.rounds for seconds in times[1:]]


def write_work(arguments: argparse.Namespace, folder: Path) -> Path:
    """The product gets a file of prompts. The peer gets their ids, in the order that the product uses."""
    renderer = Renderer(load_tokenizer(arguments.model), ChatSettings())
    count = arguments.steps * WORK["batch_size"]
    rows = read_rows(arguments.data, prompt_row, {})
    fitted = ((row.prompt, renderer.prompt(row.prompt, WORK["prompt_tokens"])) for row in rows)
    # Only prompts that fit whole, so that both sides' reward models read the same text.
    chosen = list(
        islice(((prompt, fit.ids[0]) for prompt, fit in fitted if fit and not fit.shortened), count)
    )
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt, _ in chosen))
    work = WORK | {
        "model": arguments.model,
        "reward_model": arguments.reward_model,
        "steps": arguments.steps,
        "prompts": str(prompts),
        "prompt_ids": [chosen[row][1] for row in batch_rows(len(chosen), count, step=0, seed=0)],
    }
    (folder / "work.json").write_text(json.dumps(work))
    return folder / "work.json"


def print_table(sides: list[Side]) -> None:
    """A ratio's range is over pairs of steps that had the same prompts."""
    peer = sides[0]
    print("| side | steady step, s | speed against TRL | start-up, s | peak GiB |\n|---|---|---|---|---|")
    for side in sides:
        ratios = [theirs / ours for theirs, ours in zip(peer.steady, side.steady, strict=True)]
        step = f"{fmean(side.steady):.1f} ({min(side.steady):.1f} to {max(side.steady):.1f})"
        speed = f"{fmean(peer.steady) / fmean(side.steady):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        start_up = fmean(times[0] for times in side.rounds)
        print(f"| {side.name} | {step} | {speed} | {start_up:.0f} | {side.peak_gib:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="prompts or preference pairs")
    parser.add_argument("--reward_model", required=True, help="a reward model with the policy's tokenizer")
    parser.add_argument("--peer", required=True, help="the folder that holds TRL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="auto", choices=["auto", "bf16", "fp32"])
    parser.add_argument("--peer_micro_batch", default="8")
    parser.add_argument("--steps", type=int, default=3, help="in each round; the first counts as start-up")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    precision = "bf16" if compute_dtype(arguments.precision, default_device()) == torch.bfloat16 else "fp32"

    peer_environment = PEER_MALLOC | {"PYTHONPATH": arguments.peer}
    sides = [
        Side("TRL 1.12", "ppo_trl.py", ["--micro-batch", arguments.peer_micro_batch], peer_environment),
        Side("rlhf, separate critic", "ppo_rlhf.py", ["--critic", "separate"]),
        Side("rlhf, shared critic", "ppo_rlhf.py", ["--critic", "shared"]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        work = write_work(arguments, Path(folder))
        for _ in range(arguments.rounds):
            for side in sides:
                side.run(work, precision)
    print(f"{arguments.model} in {precision}, {torch.get_num_threads()} threads\n")
    print_table(sides)


if __name__ == "__main__":
    main()
