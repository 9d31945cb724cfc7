"""Wall time until a policy first reaches its mark, beside Stable-Baselines3 with the zoo's settings."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from control_side import JOBS

# A second thread can help only the peer's wide networks. Our side has one throughout.
PEER_THREADS = {"cartpole-ppo-clip": 1, "cartpole-a2c": 1, "pendulum-td3": 2, "pendulum-sac": 2}


def run_side(side: str, job: str, seed: int, peer: str) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name("control_side.py")), side, job, str(seed)]
    environment = os.environ | ({"PYTHONPATH": peer} if side == "sb3" else {})
    launched = time.time()
    result = json.loads(subprocess.check_output([*command, str(PEER_THREADS[job])], env=environment))
    result["start_up"] = result.pop("started") - launched
    result["whole"] = result["start_up"] + result["seconds"]
    print(job, side, seed, json.dumps(result), file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102, 103, 104])
    arguments = parser.parse_args()

    print("| job | side | reached | steps | training, s | start-up, s | faster by | with start-up |")
    print("|---" * 8 + "|")
    for job in arguments.jobs:
        runs: dict[str, list[dict[str, float]]] = {"sb3": [], "rlhf": []}
        for seed in arguments.seeds:
            for side, results in runs.items():
                results.append(run_side(side, job, seed, arguments.peer))
        middle = {
            side: {key: median(run[key] for run in runs[side]) for key in runs[side][0]} for side in runs
        }
        for side, results in runs.items():
            seconds, own = [run["seconds"] for run in results], middle[side]
            cells = [
                f"{sum(run['reached'] for run in results)} of {len(results)}",
                f"{own['steps']:,.0f}",
                f"{own['seconds']:.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
                f"{own['start_up']:.1f}",
                *(f"{middle['sb3'][key] / own[key]:.1f}×" * (side == "rlhf") for key in ("seconds", "whole")),
            ]
            print(f"| `{job}` | {side} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
