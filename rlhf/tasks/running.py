"""A trainer's whole run: evaluate, train, evaluate again, and save."""

import os
import platform
import sys
import time
from typing import Any

import torch

from rlhf.core.distributed import process_count, process_index, wait_for_all
from rlhf.recipe.schema import Recipe
from rlhf.runs.folder import Run
from rlhf.runs.model_card import model_card, run_length
from rlhf.runs.progress import progress
from rlhf.runs.tables import headline_rows, print_samples, print_table
from rlhf.tasks.base import Trainer
from rlhf.terminal import note
from rlhf.version import __version__

SAMPLES_SHOWN = 6


def run_to_end(trainer: Trainer, recipe: Recipe, run: Run) -> None:
    started = time.perf_counter()
    is_main = process_index() == 0

    def log_samples(split: str) -> None:
        if is_main:
            run.append(
                "samples.jsonl",
                [{"step": trainer.steps_done, "split": split} | row for row in trainer.samples],
            )

    hardware = _hardware(trainer)
    note(f"{run_length(recipe, trainer.steps)} on {hardware['device']}, in {hardware['precision']}.")
    before, samples_before = trainer.evaluate(), trainer.samples
    log_samples("eval")
    with progress(trainer.steps) as show:
        while trainer.steps_done < trainer.steps:
            metrics = trainer.step()
            if is_main:
                run.append("metrics.jsonl", [metrics])
            log_samples("train")
            show(metrics)
    # Saved first, so that a reward that fails in the last evaluation does not cost the model.
    trainer.save(run.partial_model)
    if is_main:
        run.keep_model()
    after = trainer.evaluate()
    log_samples("eval")

    if is_main:
        summary = {
            "task": recipe.task,
            "steps": trainer.steps_done,
            "seconds": time.perf_counter() - started,
            "eval": {"before": before, "after": after},
            "versions": _versions(),
            "hardware": hardware,
        }
        (run.model / "README.md").write_text(model_card(recipe, summary), "utf-8")
        if page := trainer.report(run.path.name, summary):
            (run.path / "report.html").write_text(page, "utf-8")
        run.finish(summary)
        if trainer.samples:
            print_samples(samples_before[:SAMPLES_SHOWN], trainer.samples[:SAMPLES_SHOWN])
        heading, *rows = headline_rows(before, after)
        print_table(heading, rows)
        for concern in after.get("concerns", []):
            print(f"- {concern}")
        if page:
            note(f"The report card is {run.path / 'report.html'}")
    note(f"The model is in {run.model}")
    wait_for_all()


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
        "precision": "bf16" if trainer.dtype == torch.bfloat16 else "fp32",
    }
