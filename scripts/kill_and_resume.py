"""Kill a run with SIGKILL at random moments, and compare its end with that of an unbroken run.

    python scripts/kill_and_resume.py RECIPE --kills 50 [--key=value …]

Each attempt is a fork, so that the kills fall in the run and not in Python's imports. The last line is JSON.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import rlhf
import rlhf.runs.tensor_files
import rlhf.trainers.loop
import rlhf.trainers.policy
from rlhf.recipe.overrides import parse_flags
from rlhf.runs.folder import Run


def attempt(recipe: object, run: Run) -> int:
    if child := os.fork():
        return child
    try:
        sys.stdout = sys.stderr = run.path.with_suffix(".log").open("a", buffering=1)
        rlhf.train(recipe, output=run.path)
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.__stderr__, flush=True)
        os._exit(1)
    os._exit(0)


def wait(child: int) -> None:
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) > 0:
        sys.exit("An attempt failed by itself.")


def result(run: Run) -> list[object]:
    files = [run.model / "model.safetensors", run.path / "samples.jsonl"]
    metrics = [line | {"seconds": 0} for line in run.metrics]
    return [metrics, run.summary["eval"], *(path.read_bytes() for path in files if path.exists())]


def last_change(run: Run) -> int:
    """Each attempt writes the recipe just before it trains."""
    path = run.path / "recipe.yaml"
    return path.stat().st_mtime_ns if path.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("recipe")
    parser.add_argument("--kills", type=int, default=50)
    arguments, flags = parser.parse_known_args()
    recipe = rlhf.load_recipe(arguments.recipe, {"checkpoint.every_steps": 1} | parse_flags(flags))
    chance = random.Random(0)

    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Run(Path(folder, "unbroken")), Run(Path(folder, "broken"))
        wait(attempt(recipe, unbroken))
        kills = in_saves = 0
        while kills < arguments.kills and not broken.finished:
            steps_left = unbroken.summary["steps"] - max(
                (found.step for found in broken.checkpoints.newest_first()), default=0
            )
            # On average the kills reach to the run's end, which may come a few kills early.
            span = (
                2
                * max(steps_left / (arguments.kills - kills), 1)
                * unbroken.summary["seconds"]
                / unbroken.summary["steps"]
            )
            before, child = last_change(broken), attempt(recipe, broken)
            deadline = time.monotonic() + 120
            while kills % 10 and last_change(broken) == before and time.monotonic() < deadline:
                time.sleep(0.002)  # Every tenth kill falls in the start-up, and the others after it.
            time.sleep(chance.uniform(0, span))
            os.kill(child, signal.SIGKILL)
            wait(child)
            kills += not broken.finished
            in_saves += any(broken.checkpoints.path.glob("*.partial"))
        wait(attempt(recipe, broken))
        print(
            json.dumps(
                {"kills": kills, "in_saves": in_saves, "identical": result(broken) == result(unbroken)}
            )
        )


if __name__ == "__main__":
    main()
