"""What a finished run writes and prints."""

import os
import platform
import sys
from typing import Any

import torch

from rlhf.analysis.run_page import run_page
from rlhf.core.distributed import process_count
from rlhf.recipe.schema import Recipe
from rlhf.runs.disk import write_text
from rlhf.runs.folder import Run
from rlhf.runs.model_card import model_card
from rlhf.runs.tables import headline_rows, print_samples, print_table, remarks
from rlhf.tasks.base import Metrics, Trainer
from rlhf.terminal import note
from rlhf.version import __version__

SAMPLES_SHOWN = 6


def publish(
    trainer: Trainer,
    recipe: Recipe,
    run: Run,
    notes: dict[str, Any],
    after: Metrics,
    findings: dict[str, Any],
) -> None:
    summary = {
        "task": recipe.task,
        "steps": trainer.steps_done,
        **findings,
        "eval": {"before": notes["before"], "after": after},
        "versions": _versions(),
        "hardware": _hardware(trainer),
    }
    (run.model / "README.md").write_text(model_card(recipe, summary), "utf-8")
    write_text(run.report, run_page(run, summary))
    run.finish(summary)
    if trainer.samples:
        print_samples(notes["samples_before"], trainer.samples[:SAMPLES_SHOWN])
    heading, *rows = headline_rows(notes["before"], after)
    print_table(heading, rows)
    for remark in remarks(summary):
        print(f"- {remark}")
    note(f"The report is {run.report}")


def describe_hardware(trainer: Trainer) -> str:
    found = _hardware(trainer)
    spread = f", over {found['processes']} processes with {found['sharding']}" if found["sharding"] else ""
    return f"{found['device']}, in {found['precision']}{spread}"


def _versions() -> dict[str, str]:
    used = [name for name in ("torch", "transformers", "accelerate", "gymnasium") if name in sys.modules]
    packages = {name: str(sys.modules[name].__version__) for name in used}
    return {"python": platform.python_version(), "rlhf": __version__} | packages


def _hardware(trainer: Trainer) -> dict[str, Any]:
    is_cuda = trainer.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(trainer.device) if is_cuda else "cpu",
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "threads": trainer.threads,
        "processes": process_count(),
        "sharding": None if process_count() == 1 else "fsdp" if trainer.sharded else "ddp",
        "precision": "bf16" if trainer.dtype == torch.bfloat16 else "fp32",
    }
