"""The training loop: evaluate, train with checkpoints, save, evaluate again, and write the results."""

import os
import platform
import sys
import time
from typing import Any

import torch
from safetensors import SafetensorError

from rlhf.errors import RunFailed
from rlhf.parallel.collectives import process_count, process_index, wait_for_all
from rlhf.parallel.signals import deferred_stops
from rlhf.recipe.schema import Recipe
from rlhf.reports.run_page import run_page
from rlhf.reports.tables import headline_rows, print_samples, print_table, remarks
from rlhf.runs.checkpointer import Checkpointer, resume_hint, state_check
from rlhf.runs.disk import write_text
from rlhf.runs.folder import Run
from rlhf.runs.model_card import model_card, run_length
from rlhf.runs.progress import describe, progress
from rlhf.runs.trackers import Trackers
from rlhf.terminal import note
from rlhf.trainers.base import Metrics, Trainer
from rlhf.version import __version__

SAMPLES_SHOWN = 6


class TrainingLoop:
    """Runs a trainer to its end, and writes its run folder."""

    def __init__(self, trainer: Trainer, recipe: Recipe, run: Run, notes: dict[str, Any]) -> None:
        """`notes` are a checkpoint's, if the trainer has resumed from one."""
        self.trainer, self.recipe, self.run, self.notes = trainer, recipe, run, notes
        self._started = time.perf_counter() - notes.get("seconds", 0)
        self._is_main = process_index() == 0
        self._checkpointer = Checkpointer(trainer, run, recipe.checkpoint, self._present_notes)
        self._trackers = Trackers(recipe, run.path)
        self._last_evaluation: tuple[int, Metrics] = (-1, {})

    def train(self) -> None:
        trainer = self.trainer
        note(f"{run_length(self.recipe, trainer.steps)} on {describe_hardware(trainer)}.")
        try:
            if self._is_main:
                self.run.rewind(self.notes.get("log_sizes", {}))
            if not self.notes:
                before = self._first_figures()
                self.notes = {"before": before, "samples_before": trainer.samples[:SAMPLES_SHOWN]}
            self._run_steps()
            after = self._final_figures()
            findings = trainer.findings()
            if self._is_main:
                publish(trainer, self.recipe, self.run, self.notes, after, self._seconds() | findings)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RunFailed(f"Cannot write to {self.run.path}: {cause}. {resume_hint(self.run)}") from error
        finally:
            self._trackers.close()
        note(f"The model is in {self.run.model}")
        wait_for_all()

    def _run_steps(self) -> None:
        trainer, callback, first = self.trainer, self.trainer.callback, self.trainer.steps_done
        check_state = state_check(trainer)
        with deferred_stops() as signals:
            with progress(first, trainer.steps) as show:
                while (step := trainer.steps_done) < trainer.steps and not (
                    callback and callback.should_stop
                ):
                    show(self._step())
                    if step == first and self.recipe.checkpoint.keep:
                        check_state()
                    self._checkpointer.after_step(signals)
            self._checkpointer.save()
            self._checkpointer.after_step(signals)
        if trainer.best:
            trainer.best.restore()  # The last checkpoint comes first, so it keeps the last weights too.
        trainer.save(self.run.partial_model)
        if self._is_main:
            self.run.keep_model()

    def _step(self) -> Metrics:
        metrics = self.trainer.step()
        self._log("metrics.jsonl", metrics)
        self._log_samples("train")
        if callback := self.trainer.callback:
            callback.after_step(metrics)
            if callback.should_evaluate(metrics["step"]):
                figures = self._evaluate("checkup")
                note(f"Held out, at step {metrics['step']:,}: {describe(figures)}")
        return metrics

    def _evaluate(self, split: str) -> Metrics:
        trainer, step = self.trainer, self.trainer.steps_done
        assert trainer.callback is not None
        figures = trainer.validate()
        self._log_samples(split)
        self._log("evaluations.jsonl", {"step": step} | figures, "eval/")
        trainer.callback.after_evaluation(step, figures, trainer.samples)
        self._last_evaluation = step, figures
        return figures

    def _first_figures(self) -> Metrics:
        """Of the starting model, on the rows that are reported."""
        trainer = self.trainer
        if not trainer.has_validation_split:
            return self._evaluate("eval") if trainer.callback else trainer.evaluate()
        self._evaluate("checkup")
        figures = trainer.evaluate()
        self._log_samples("eval")
        return figures

    def _final_figures(self) -> Metrics:
        """Of the model that was saved."""
        trainer, (step, figures) = self.trainer, self._last_evaluation
        is_restored = trainer.best and trainer.best.is_restored
        if step != trainer.steps_done or is_restored or trainer.has_validation_split:
            figures = trainer.evaluate()
        if trainer.callback and trainer.callback.every is None:
            self._log("evaluations.jsonl", {"step": trainer.steps_done} | figures, "eval/")
        self._log_samples("eval")
        return figures

    def _log(self, log: str, line: Metrics, prefix: str = "") -> None:
        if self._is_main:
            self.run.append(log, [line])
            self._trackers.log(line, prefix)

    def _log_samples(self, split: str) -> None:
        if self._is_main:
            mark = {"step": self.trainer.steps_done, "split": split}
            self.run.append("samples.jsonl", [mark | row for row in self.trainer.samples])

    def _seconds(self) -> dict[str, float]:
        """Over all attempts, without the steps that a crash lost."""
        saving = self.notes.get("checkpoint_seconds", 0) + self._checkpointer.seconds
        return {"seconds": time.perf_counter() - self._started, "checkpoint_seconds": saving}

    def _present_notes(self) -> dict[str, Any]:
        return self.notes | self._seconds() | {"log_sizes": self.run.log_sizes()}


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
