"""The keys under `evaluation`: what a policy run measures while it trains."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from rlhf.core.settings import Settings
from rlhf.recipe.rewards import RewardSettings

AlarmKind = Literal["judge", "length", "repetition", "unfinished"]


class EvaluationSettings(Settings):
    every: int | None = Field(None, ge=1)
    """Steps between evaluations on the held-out prompts. With a judge, the default is a tenth of the run."""
    judge: RewardSettings | None = None
    """A reward that only evaluations use, and that is never optimised. Its keys are those of `rewards.N`."""
    keep: Literal["best", "last"] = "best"
    """With a judge, the saved model is the one that it scored highest, or the last."""
    stop_on: list[AlarmKind] = Field(default_factory=list)
    """The alarms that end the run: any of `judge`, `length`, `repetition` and `unfinished`."""

    @model_validator(mode="after")
    def _has_what_it_stops_on(self) -> Self:
        if "judge" in self.stop_on and self.judge is None:
            raise ValueError("stop_on names the judge, but there is none")
        return self

    def interval(self, steps: int) -> int | None:
        return self.every or (math.ceil(steps / 10) if self.judge else None)
