"""A trainer's whole run: evaluate, train with checkpoints, save, and evaluate again."""

import time
from typing import Any

from safetensors import SafetensorError

from rlhf.core.distributed import process_index, wait_for_all
from rlhf.errors import RunFailed
from rlhf.recipe.schema import Recipe
from rlhf.runs.folder import Run
from rlhf.runs.model_card import run_length
from rlhf.runs.progress import describe, progress
from rlhf.runs.signals import deferred_stops
from rlhf.runs.tracking import Trackers
from rlhf.tasks.base import Metrics, Trainer
from rlhf.tasks.checkpointing import state_check
from rlhf.tasks.keeper import Keeper, way_on
from rlhf.tasks.results import SAMPLES_SHOWN, describe_hardware, publish
from rlhf.terminal import note


class Running:
    def __init__(self, trainer: Trainer, recipe: Recipe, run: Run, notes: dict[str, Any]) -> None:
        """`notes` are a checkpoint's, if the trainer has resumed from one."""
        self.trainer, self.recipe, self.run, self.notes = trainer, recipe, run, notes
        self._started = time.perf_counter() - notes.get("seconds", 0)
        self._is_main = process_index() == 0
        self._keeper = Keeper(trainer, run, recipe.checkpoint, self._present_notes)
        self._trackers = Trackers(recipe, run.path)
        self._last_checkup: tuple[int, Metrics] = (-1, {})

    def to_end(self) -> None:
        trainer = self.trainer
        note(f"{run_length(self.recipe, trainer.steps)} on {describe_hardware(trainer)}.")
        try:
            if self._is_main:
                self.run.rewind(self.notes.get("log_sizes", {}))
            if not self.notes:
                before = self._check_up("eval") if trainer.watch else trainer.evaluate()
                self.notes = {"before": before, "samples_before": trainer.samples[:SAMPLES_SHOWN]}
            self._train()
            after = self._final_figures()
            findings = trainer.findings()
            if self._is_main:
                publish(trainer, self.recipe, self.run, self.notes, after, self._seconds() | findings)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RunFailed(f"Cannot write to {self.run.path}: {cause}. {way_on(self.run)}") from error
        finally:
            self._trackers.close()
        note(f"The model is in {self.run.model}")
        wait_for_all()

    def _train(self) -> None:
        trainer, watch, first = self.trainer, self.trainer.watch, self.trainer.steps_done
        check_state = state_check(trainer)
        with deferred_stops() as signals:
            with progress(first, trainer.steps) as show:
                while (step := trainer.steps_done) < trainer.steps and not (watch and watch.wants_stop):
                    show(self._step())
                    if step == first and self.recipe.checkpoint.keep:
                        check_state()
                    self._keeper.after_step(signals)
            self._keeper.save()
            self._keeper.after_step(signals)
        if watch:
            watch.finish()
        trainer.save(self.run.partial_model)
        if self._is_main:
            self.run.keep_model()

    def _step(self) -> Metrics:
        metrics = self.trainer.step()
        self._log("metrics.jsonl", metrics)
        self._log_samples("train")
        if watch := self.trainer.watch:
            watch.after_step(metrics)
            if watch.is_due(metrics["step"]):
                figures = self._check_up("checkup")
                note(f"Held out, at step {metrics['step']:,}: {describe(figures)}")
        return metrics

    def _check_up(self, split: str) -> Metrics:
        trainer, step = self.trainer, self.trainer.steps_done
        assert trainer.watch is not None
        figures = trainer.evaluate()
        self._log_samples(split)
        self._log("evaluations.jsonl", {"step": step} | figures, "eval/")
        trainer.watch.after_evaluation(step, figures, trainer.samples)
        self._last_checkup = step, figures
        return figures

    def _final_figures(self) -> Metrics:
        """Of the model that was saved."""
        trainer, (step, figures) = self.trainer, self._last_checkup
        if step != trainer.steps_done or (trainer.watch and trainer.watch.has_picked):
            figures = trainer.evaluate()
        if trainer.watch and trainer.watch.every is None:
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
        """Over all attempts, less the steps that a crash lost."""
        saving = self.notes.get("checkpoint_seconds", 0) + self._keeper.seconds
        return {"seconds": time.perf_counter() - self._started, "checkpoint_seconds": saving}

    def _present_notes(self) -> dict[str, Any]:
        return self.notes | self._seconds() | {"log_sizes": self.run.log_sizes()}
