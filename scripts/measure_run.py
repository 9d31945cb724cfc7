"""Train a policy, and print its step time and memory in each tenth, and its peak beside the estimate.

    python scripts/measure_run.py RECIPE [--key=value …]

It also runs under torchrun, and then reports the largest of the processes.
"""

import resource
import sys
from statistics import fmean, median

import psutil

import rlhf
from rlhf.models.memory import GIB
from rlhf.parallel.collectives import gather, process_count
from rlhf.parallel.process_group import leave
from rlhf.recipe.overrides import parse_flags
from rlhf.terminal import note


def main() -> None:
    trainer, lines = rlhf.trainer(sys.argv[1], parse_flags(sys.argv[2:])), []
    for step in range(1, trainer.steps + 1):
        lines.append(trainer.step())
        if step % max(trainer.steps // 10, 1) == 0:
            seconds, reward = (
                median(line["seconds"] for line in lines),
                fmean(line["reward"] for line in lines),
            )
            resident = max(gather([psutil.Process().memory_info().rss]))
            note(f"step {step}: {seconds:.4f} s a step, {resident / 2**20:,.0f} MiB, reward {reward:+.2f}")
            lines.clear()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    held = [
        *trainer.optimizer.snapshot().values(),
        *(cells for adam in trainer.optimizer.adams for cells in adam.means + adam.squares),
    ]
    estimate = trainer.memory_estimate.peak(process_count(), trainer.sharded)
    note(
        f"Master weights and Adam's state: {max(gather([sum(cells.nbytes for cells in held)])) / GIB:.2f} GiB"
    )
    note(f"Peak: {max(gather([peak])) / GIB:.2f} GiB. Estimate: {estimate / GIB:.2f} GiB.")
    leave()


if __name__ == "__main__":
    main()
