"""The training loop: evaluate, train with checkpoints, save, evaluate again, and write the results."""

import os
import platform
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from rlhf.parallel.collectives import gather, process_count, process_index, wait_for_all
from rlhf.parallel.signals import deferred_stops
from rlhf.recipe.schema import Recipe
from rlhf.reports.metrics import describe
from rlhf.reports.pages import run_page
from rlhf.reports.tables import headline_rows, print_samples, print_table, remarks
from rlhf.runs.checkpointer import Checkpointer
from rlhf.runs.disk import explained_write_errors, is_disk_full, write_text
from rlhf.runs.folder import CARD, Run
from rlhf.runs.model_card import model_card, run_length
from rlhf.runs.progress import progress
from rlhf.runs.trackers import Trackers
from rlhf.terminal import note
from rlhf.trainers.base import Metrics, Trainer
from rlhf.version import __version__

SAMPLES_SHOWN = 6


class TrainingLoop:
    """Runs a trainer to its end, and writes its run folder."""

    def __init__(
        self,
        trainer: Trainer,
        recipe: Recipe,
        run: Run,
        notes: dict[str, Any],
        callables: dict[str, Callable[..., Any]],
    ) -> None:
        """`notes` are a checkpoint's, if the trainer has resumed from one. `callables` are the user's."""
        self.trainer, self.recipe, self.run, self.notes = trainer, recipe, run, notes
        self._callables = callables
        self._started = time.perf_counter() - notes.get("seconds", 0)
        self._is_main = process_index() == 0
        self._checkpointer = Checkpointer(trainer, run.checkpoints, recipe.checkpoint, self._present_notes)
        self._trackers = Trackers(recipe, run.path)
        self._last_evaluation: tuple[int, Metrics] = (-1, {})

    def train(self) -> None:
        trainer = self.trainer
        note(f"{run_length(self.recipe, trainer.steps)} on {describe_hardware(trainer)}.")
        try:
            with explained_write_errors(self.run.path, self.run.checkpoints.resume_hint):
                if self._is_main:
                    self.run.rewind(self.notes.get("log_sizes", {}))
                if not self.notes:
                    before = self._first_figures()
                    self.notes = {"before": before, "samples_before": trainer.samples[:SAMPLES_SHOWN]}
                if (samples := self.notes.pop("samples_to_log", None)) and self._is_main:
                    self.run.append(
                        "samples.jsonl",
                        [{"step": 0, "split": "eval"} | row | {"upgraded": True} for row in samples],
                    )
                self._run_steps()
                self._save_model()
                after, findings = self._final_figures(), trainer.findings()
                if self._is_main:
                    self._publish(after, findings)
        finally:
            self._record_variables()
            self._trackers.close()
        note(f"The model is in {self.run.model}")
        wait_for_all()

    def _run_steps(self) -> None:
        trainer, callback, first = self.trainer, self.trainer.callback, self.trainer.steps_done
        with deferred_stops() as signals:
            if self.notes.pop("evaluation_is_due", False):
                self._evaluate_between_steps()
            with progress(first, trainer.steps) as show:
                while (step := trainer.steps_done) < trainer.steps and not (
                    callback and callback.should_stop
                ):
                    show(self._step())
                    if step == first:
                        self._record_variables()  # Now, since a process that is killed cannot do it.
                    self._checkpointer.after_step(signals)
            self._checkpointer.save()  # Before the best weights return, so that it has the last ones too.
            self._checkpointer.after_step(signals)

    def _step(self) -> Metrics:
        with self._saving_if_a_reward_fails():
            metrics = self.trainer.step()
        self._log("metrics.jsonl", metrics)
        self._log_samples("train")
        if callback := self.trainer.callback:
            callback.after_step(metrics)
            if callback.should_evaluate(metrics["step"]):
                self._evaluate_between_steps()
        return metrics

    def _evaluate_between_steps(self) -> None:
        with self._saving_if_a_reward_fails(evaluation_is_due=True):
            figures = self._evaluate("checkup")
        note(f"Evaluation at step {self.trainer.steps_done:,}: {describe(figures)}")

    def _saving_if_a_reward_fails(self, **notes: Any) -> AbstractContextManager[None]:
        has_rewards = self.recipe.task == "policy"
        return self._checkpointer.saving_if_a_reward_fails(**notes) if has_rewards else nullcontext()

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

    def _save_model(self) -> None:
        """The model matters more than the checkpoints, so on a full disk they make room for it."""
        if self.trainer.best:
            self.trainer.best.restore()
        while True:
            failure = None
            try:
                self.trainer.save(self.run.partial_model)
            except Exception as error:
                if not is_disk_full(error):
                    raise
                failure = OSError(
                    getattr(error, "strerror", None) or str(error)
                )  # Without its frames' weights.
            if not any(gather([failure is not None])):
                break
            if self._is_main:
                self._make_room(failure)
            wait_for_all()
        if self._is_main:
            self.run.keep_model()

    def _make_room(self, failure: OSError | None) -> None:
        shutil.rmtree(self.run.partial_model, ignore_errors=True)
        model = getattr(self.trainer, "model", torch.nn.Module())
        size = 4 * sum(weight.numel() for weight in model.parameters())
        if (deleted := self.run.checkpoints.give_up_oldest(size)) is None:
            raise failure or OSError("the disk is full")
        note(f"The disk is full, so the checkpoint of step {deleted.step:,} is deleted to save the model.")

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

    def _publish(self, after: Metrics, findings: dict[str, Any]) -> None:
        """Write the card, the report and the summary, and print the result."""
        trainer, run, before = self.trainer, self.run, self.notes["before"]
        summary = {
            "task": self.recipe.task,
            "steps": trainer.steps_done,
            **self._seconds(),
            **findings,
            **({"accepted_changes": run.accepted_changes} if run.accepted_changes else {}),
            **({"upgrade": self.notes["upgrade"]} if "upgrade" in self.notes else {}),
            "eval": {"before": before, "after": after},
            "versions": _versions(),
            "hardware": _hardware(trainer),
        }
        (run.model / CARD).write_text(model_card(self.recipe, summary), "utf-8")
        write_text(run.report, run_page(run, summary))
        run.finish(summary)
        if trainer.samples and self.notes["samples_before"]:
            print_samples(self.notes["samples_before"], trainer.samples[:SAMPLES_SHOWN])
        heading, *rows = headline_rows(before, after)
        print_table(heading, rows)
        for remark in remarks(summary):
            print(f"- {remark}")
        note(f"The report is {run.report}")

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

    def _record_variables(self) -> None:
        if self._is_main and self._callables:
            self.run.record_variables(self._callables)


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
        "precision": {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(trainer.dtype, "fp32"),
    }
