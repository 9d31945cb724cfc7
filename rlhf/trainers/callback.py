"""What a policy run does between steps: evaluate, raise alarms, and keep the best-judged model."""

from typing import Any

from rlhf.core.optimizer import BestWeights, Optimizer
from rlhf.experiments.alarms import Alarms
from rlhf.recipe.schema import PolicyRecipe
from rlhf.terminal import note


class EvaluationCallback:
    """Every process sees the same figures, so all decide alike."""

    def __init__(self, recipe: PolicyRecipe, steps: int, optimizer: Optimizer) -> None:
        self._settings, self._steps = recipe.evaluation, steps
        self.every = recipe.evaluation.interval(steps)
        self.alarms, self.best = Alarms(recipe.batch_size), BestWeights(optimizer)

    @property
    def wants_stop(self) -> bool:
        return any(alarm["kind"] in self._settings.stop_on for alarm in self.alarms.raised)

    @property
    def has_picked(self) -> bool:
        return self.best.has_offers and not self.best.has_copy

    def is_due(self, step: int) -> bool:
        return self.every is not None and (step % self.every == 0 or step == self._steps or self.wants_stop)

    def after_step(self, metrics: dict[str, Any]) -> None:
        known = len(self.alarms.raised)
        self.alarms.after_step(metrics)
        self._announce(known)

    def after_evaluation(self, step: int, figures: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if self._settings.judge is None:
            return
        score, known = figures["judge"], len(self.alarms.raised)
        if score is not None:
            self.alarms.after_evaluation(step, figures, [sample["judge"] for sample in samples])
            self._announce(known)
        if self._settings.keep == "best":
            self.best.offer(float("inf") if score is None else -score, step, is_last=False)

    def finish(self) -> None:
        """Give the model the weights that are kept. The last checkpoint comes first, so it loses neither."""
        self.best.put_back()

    def kept_step(self, step: int) -> int:
        """At the end of a run of `step` steps."""
        return self.best.step if self.best.has_offers else step

    def _announce(self, known: int) -> None:
        for alarm in self.alarms.raised[known:]:
            ending = " The run stops here." if alarm["kind"] in self._settings.stop_on else ""
            note(f"Alarm at step {alarm['step']:,}: {alarm['text']}{ending}")
