"""Learning-rate schedules, as functions of the step alone."""

import math

from rlhf.core.settings import OptimizerSettings


def rate_factor(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The share of the peak rate for step `step`, counted from 0, in a run of `steps`."""
    warmup = settings.warmup_steps
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = min((step - warmup) / max(steps - warmup, 1), 1)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        settings.schedule
    ]
