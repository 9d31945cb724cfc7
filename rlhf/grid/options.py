"""What `rlhf compare` takes beside a recipe."""

from typing import Annotated, Any

from pydantic import Field

from rlhf.core.settings import Settings

MOST_SEEDS = 1000


class CompareOptions(Settings):
    algorithms: list[str] = Field(default_factory=list)
    seeds: int = Field(3, ge=1, le=MOST_SEEDS)
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    jobs: int | None = Field(None, ge=1, le=1024)
    tune_lr: bool | list[Annotated[float, Field(gt=0)]] = False
    tune_seeds: int = Field(2, ge=1, le=MOST_SEEDS)
    threshold: float | None = None
    variance_rollouts: int | None = Field(None, ge=0, le=10_000)
    best_of: int = Field(16, ge=0, le=256)
