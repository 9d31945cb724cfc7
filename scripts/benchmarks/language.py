"""Time a step of each trainer beside TRL's, on the same rows. Start it with scripts/benchmark."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from side import DTYPES, now
from work import write_work

from rlhf.models.hardware import compute_dtype, default_device

HERE = Path(__file__).parent
# The product sets these for itself, so the peer gets them too.
PEER_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # For both sides, since each imports torch before its toolkit.
PEER_MICRO_BATCH = {"ppo": 8, "grpo": 2, "reward": 1, "dpo": 1, "sft": 1}
PEER_PACKING = 512
CRITICS = {
    "separate critic": {"critic": "separate", "critic_init": "reward"},
    "shared critic": {"critic": "shared"},
}


@dataclass
class Side:
    name: str
    command: list[str]
    settings: dict[str, Any]
    environment: dict[str, str] = field(default_factory=dict)
    rounds: list[dict[str, Any]] = field(default_factory=list)

    def run(self, work: Path) -> None:
        command, started = [sys.executable, *self.command, work, json.dumps(self.settings)], time.time()
        done = subprocess.run(
            command, env=os.environ | self.environment, capture_output=True, text=True, cwd=HERE
        )
        if done.returncode:
            sys.exit(f"{self.name} failed:\n{done.stderr}")
        self.add(json.loads(done.stdout.splitlines()[-1]), started)

    def add(self, result: dict[str, Any], started: float) -> None:
        result["seconds"] = [end - start for start, end in pairwise([started, *result["step_ends"]])]
        self.rounds.append(result)
        print(
            f"{self.name}: {', '.join(f'{seconds:.2f}' for seconds in result['seconds'])} s", file=sys.stderr
        )

    @property
    def steady(self) -> list[float]:
        return [seconds for result in self.rounds for seconds in result["seconds"][1:]]


def sides_of(job: str, precision: str, peers: str, micro_batches: list[int]) -> list[Side]:
    """The first ones are the peer, and the fastest of those is what the others are compared with."""
    version, script = ("1.12", "trl_ppo.py") if job == "ppo" else ("1.21", "trl_newest.py")
    settings, environment = (
        {"job": job, "precision": precision},
        PEER_MALLOC | {"PYTHONPATH": f"{peers}/trl-{version}"},
    )
    theirs = [
        Side(f"TRL {version}, micro-batch {rows}", [script], settings | {"micro_batch": rows}, environment)
        for rows in micro_batches or [PEER_MICRO_BATCH[job]]
    ]
    if job == "sft":
        packed = settings | {"micro_batch": 1, "packing": PEER_PACKING}
        theirs.append(Side(f"TRL {version}, packed to {PEER_PACKING}", [script], packed, environment))
    forms = {f"rlhf, {name}": changes for name, changes in CRITICS.items()} if job == "ppo" else {"rlhf": {}}
    return theirs + [
        Side(name, ["language_rlhf.py"], settings | {"changes": own}) for name, own in forms.items()
    ]


def sides_by_processes(precision: str) -> list[Side]:
    """PPO with one thread in each process."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    forms = [
        ("1 process", [], "auto"),
        ("2 processes, ddp", torchrun, "ddp"),
        ("2 processes, fsdp", torchrun, "fsdp"),
    ]
    settings = {"job": "ppo", "precision": precision}
    return [
        Side(
            name,
            [*launcher, "language_rlhf.py"],
            settings | {"changes": {"sharding": mode}},
            {"OMP_NUM_THREADS": "1"},
        )
        for name, launcher, mode in forms
    ]


def product_rate(dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product, at best."""
    size = 8192 if torch.cuda.is_available() else 2048
    square, best = torch.randn(size, size, device=default_device()).to(dtype), 0.0
    for _ in range(10):
        started = now()
        square @ square.T
        best = max(best, 2 * size**3 / (now() - started))
    return best


def rows_of(job: str, sides: list[Side], rate: float) -> list[list[str]]:
    """A ratio's range is over pairs of steps that had the same rows."""
    base = min(
        [side for side in sides if "TRL" in side.name] or sides[:1], key=lambda side: fmean(side.steady)
    )
    rows = []
    for side in sides:
        ratios, step = [a / b for a, b in zip(base.steady, side.steady, strict=True)], fmean(side.steady)
        last = side.rounds[-1]
        rows.append(
            [
                job,
                side.name,
                f"{step:.3g} ({min(side.steady):.3g} to {max(side.steady):.3g})",
                ""
                if side is base
                else f"{fmean(base.steady) / step:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
                f"{fmean(result['seconds'][0] for result in side.rounds):.0f}",
                f"{max(result['peak_gib'] for result in side.rounds):.1f}",
                f"{last['operations'] / rate / step:.0%}"
                if "operations" in last and job != "processes" and not torch.cuda.is_available()
                else "",
                ", ".join(f"{phase} {seconds:.2g}" for phase, seconds in last.get("phases", {}).items()),
            ]
        )
    return rows


def print_table(rows: list[list[str]]) -> None:
    heading = [
        "job",
        "side",
        "steady step, s",
        "speed",
        "start-up, s",
        "peak GiB",
        "of the limit",
        "by phase, s",
    ]
    print("\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="preference pairs")
    parser.add_argument("--peers", required=True, help="the folder that holds each release of TRL")
    parser.add_argument(
        "--jobs", nargs="+", default=list(PEER_MICRO_BATCH), choices=[*PEER_MICRO_BATCH, "processes"]
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="auto", choices=["auto", *DTYPES])
    parser.add_argument("--peer_micro_batch", nargs="+", type=int, default=[], help="each is tried")
    parser.add_argument("--sizes", type=json.loads, default={}, help="JSON that replaces keys of work.py")
    parser.add_argument("--steps", type=int, default=3, help="in each round; the first counts as start-up")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    dtype = compute_dtype(arguments.precision, default_device())
    precision, rate, rows = "bf16" if dtype == torch.bfloat16 else "fp32", product_rate(dtype), []

    with tempfile.TemporaryDirectory() as folder:
        work = write_work(Path(folder), arguments.model, arguments.data, arguments.steps, **arguments.sizes)
        for job in arguments.jobs:
            if job == "processes":
                sides = sides_by_processes(precision)
            else:
                sides = sides_of(job, precision, arguments.peers, arguments.peer_micro_batch)
            for side in sides * arguments.rounds:
                side.run(work)
            rows += rows_of(job, sides, rate)
    print(f"{arguments.model} in {precision}, {torch.get_num_threads()} threads, {rate / 1e9:,.0f} GFLOP/s\n")
    print_table(rows)


if __name__ == "__main__":
    main()
