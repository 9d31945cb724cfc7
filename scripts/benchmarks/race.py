"""Race TRL to 90% positive on the sentiment task. Start it with `scripts/benchmark race`.

Each entry is a side and its settings, as in `trl-grpo,lr=1e-4,kl=0.02` or `rlhf,optimizer.lr=2e-4`.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from language import HERE, PEER_MALLOC

PEERS = {"rlhf": "", "trl-ppo": "trl-1.12", "trl-grpo": "trl-1.21"}


def run(entry: str, arguments: argparse.Namespace) -> None:
    side, *pairs = entry.split(",")
    shared = {key: str(getattr(arguments, key).resolve()) for key in ("prompts", "reward_model")}
    work = shared | {"seed": arguments.seed, "most_samples": arguments.most_samples, "side": side}
    work["settings"] = dict(pair.split("=") for pair in pairs)
    environment = os.environ | PEER_MALLOC
    if PEERS[side]:
        environment["PYTHONPATH"] = f"{arguments.peers}/{PEERS[side]}"
    if arguments.at_once > 1:
        environment["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // arguments.at_once, 1))
    script = "race_trl.py" if PEERS[side] else "race_rlhf.py"
    done = subprocess.run(
        [sys.executable, script, json.dumps(work)], env=environment, capture_output=True, text=True, cwd=HERE
    )
    if done.returncode:
        sys.exit(f"{entry} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    seconds = f"{result['seconds']:.0f}" if arguments.at_once == 1 else "not timed"
    print(
        f"| {entry} | {result['positive']:.1%} | {result['kl']:.1f} | {result['samples']:,} | {seconds} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="+")
    parser.add_argument("--peers", required=True, help="the folder that holds each release of TRL")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--reward_model", type=Path, required=True)
    parser.add_argument("--most_samples", type=int, default=4000, help="an entry gives up after this many")
    parser.add_argument("--at_once", type=int, default=1, help="for a search: above 1, nothing is timed")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| entry | judged positive | KL, nats | samples | seconds |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(arguments.at_once) as pool:
        list(pool.map(lambda entry: run(entry, arguments), arguments.entries))


if __name__ == "__main__":
    main()
