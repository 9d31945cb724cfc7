"""What a policy run does between steps: evaluate, raise alarms, and keep the best-judged weights."""

import math
from typing import Any

from rlhf.core.optimizer import BestWeights
from rlhf.experiments.alarms import Alarms
from rlhf.recipe.schema import PolicyRecipe
from rlhf.terminal import note
from rlhf.trainers.datasets import Prompts


class EvaluationCallback:
    """The training loop calls it. Every process sees the same figures, so all decide alike."""

    def __init__(self, recipe: PolicyRecipe, steps: int, best: BestWeights) -> None:
        self._settings, self._steps, self._best = recipe.evaluation, steps, best
        self.every = recipe.evaluation.interval(steps)
        self.alarms = Alarms(recipe.batch_size)

    @property
    def should_stop(self) -> bool:
        return any(alarm["kind"] in self._settings.stop_on for alarm in self.alarms.raised)

    def split(self, prompts: Prompts) -> tuple[list[int], list[int]]:
        """The indices of the held-out prompts that pick the model, if any, and of those that report on it."""
        rows, settings = range(len(prompts)), self._settings
        if settings.judge is None or settings.keep != "best" or settings.validation_share == 0:
            return [], list(rows)
        ids = [prompts[row].prompt_id for row in rows]
        distinct = sorted(set(ids))
        count = min(math.ceil(settings.validation_share * len(distinct)), len(distinct) - 1)
        # Spread evenly, since a file may be sorted by topic.
        picking = {distinct[index * len(distinct) // count] for index in range(count)}
        return [row for row in rows if ids[row] in picking], [row for row in rows if ids[row] not in picking]

    def should_evaluate(self, step: int) -> bool:
        return self.every is not None and (step % self.every == 0 or step == self._steps or self.should_stop)

    def after_step(self, metrics: dict[str, Any]) -> None:
        known = len(self.alarms.raised)
        self.alarms.after_step(metrics)
        self._announce(known)

    def after_evaluation(self, step: int, figures: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if self._settings.judge is None or figures["judge"] is None:
            return
        known = len(self.alarms.raised)
        self.alarms.after_evaluation(step, figures, [sample["judge"] for sample in samples])
        self._announce(known)
        if self._settings.keep == "best":
            self._best.update(-figures["judge"], step)

    def _announce(self, known: int) -> None:
        for alarm in self.alarms.raised[known:]:
            ending = " The run stops here." if alarm["kind"] in self._settings.stop_on else ""
            note(f"Alarm at step {alarm['step']:,}: {alarm['text']}{ending}")
