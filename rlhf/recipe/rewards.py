"""The keys under `rewards` and `evaluation`: what a policy is trained on, and what it is judged by."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from rlhf.core.settings import Settings
from rlhf.user_code import reference_to

_ONLY_FOR = {
    "function": ("args", "columns", "timeout", "on_error", "max_dropped"),
    "ensemble": ("combine", "spread_weight"),
}

Quantization = Literal["4bit"]
AlarmKind = Literal["judge", "length", "repetition", "unfinished"]


class RewardSettings(Settings):
    """One part of the reward: a model, an ensemble of models, or a function."""

    model: str | None = None
    """A sequence classifier: a folder, a Hub id, or `stage:NAME`."""
    label: str | int | None = None
    """For a classifier with several labels, the one whose log-odds are the reward."""
    ensemble: list[str] | None = Field(None, min_length=2)
    """Several such models, as one reward."""
    combine: Literal["mean", "worst", "mean-less-spread"] = "mean"
    """An ensemble's mean, its lowest score, or its mean minus `spread_weight` standard deviations."""
    spread_weight: float = Field(1.0, ge=0)
    """How much `mean-less-spread` charges for disagreement."""
    quantization: Quantization | None = None
    """Hold the linear layers of the model or the ensemble in 4 bits. It needs bitsandbytes."""
    function: str | Callable[..., Any] | None = Field(None, repr=False)  # A partial's repr shows its secrets.
    """`file.py:name` or `package.module:name`. From Python, also the function itself."""
    args: dict[str, Any] = Field(default_factory=dict)
    """More keyword arguments for the function."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The function's names for columns of the data, as in `{solution: reward_model.ground_truth}`."""
    timeout: float | None = Field(600, gt=0, le=10**6)
    """Seconds that one call of the function may take. `null` waits for ever."""
    on_error: Literal["stop", "drop"] = "stop"
    """When the function fails or times out, the run stops, or the row is left out and counted."""
    max_dropped: float = Field(0.1, ge=0, le=1)
    """With `drop`, the run stops once more than this share of the last 100 or so rows has failed."""
    include_reasoning: bool = False
    """Models and the ready functions score the whole completion, and not only what follows its reasoning."""
    weight: float = 1.0
    """The reward is the weighted sum of its parts."""
    name: str | None = None
    """The part's name in the logs."""

    @property
    def models(self) -> list[str]:
        return [self.model] if self.model else self.ensemble or []

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.model, self.ensemble, self.function].count(None) != 2:
            raise ValueError("give either a model or a function, or else an ensemble")
        for source, keys in _ONLY_FOR.items():
            for key in keys if getattr(self, source) is None else ():
                if getattr(self, key) != RewardSettings.model_fields[key].get_default(
                    call_default_factory=True
                ):
                    raise ValueError(f"{key} is only for a reward with the key `{source}`")
        for key in ("label", "quantization") if self.function is not None else ():
            if getattr(self, key) is not None:
                raise ValueError(f"{key} is only for a model or an ensemble")
        return self

    @field_serializer("function")
    def _name_function(self, function: str | Callable[..., Any] | None) -> str | None:
        return None if function is None else reference_to(function)


class EvaluationSettings(Settings):
    """How a policy is evaluated while it trains."""

    every: int | None = Field(None, ge=1)
    """Steps between evaluations on the held-out prompts. With a judge, the default is a tenth of the run."""
    judge: RewardSettings | None = None
    """A reward that only evaluations use, and that is never optimised. Its keys are those of `rewards.N`."""
    keep: Literal["best", "last"] = "best"
    """With a judge, the saved model is the one that it scored highest, or the last."""
    validation_share: float = Field(0.5, ge=0, lt=1)
    """With a judge and `keep: best`, the share of held-out prompts that pick the model. The rest test it."""
    stop_on: list[AlarmKind] = Field(default_factory=list)
    """The alarms that end the run: any of `judge`, `length`, `repetition` and `unfinished`."""

    @model_validator(mode="after")
    def _has_what_it_stops_on(self) -> Self:
        if "judge" in self.stop_on and self.judge is None:
            raise ValueError("stop_on names the judge, but there is none")
        return self

    def interval(self, steps: int) -> int | None:
        return self.every or (math.ceil(steps / 10) if self.judge else None)
