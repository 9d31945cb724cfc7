"""The keys of `task: sft` and `task: dpo`, whose losses TRL computes."""

from typing import Any, Literal

from pydantic import Field, field_validator

from rlhf.core.settings import OptimizerSettings
from rlhf.recipe.data import DataSettings
from rlhf.recipe.schema import LanguageRecipe

LOSS_KEYS = ("loss_type", "loss_weights", "label_smoothing", "f_divergence_type", "ld_alpha", "use_weighting")


class ExampleDataSettings(DataSettings):
    max_eval_rows: int = Field(256, ge=1)
    """Evaluation uses at most this many of the held-out rows."""
    max_tokens: int = Field(1024, ge=1)
    """The limit for a prompt with its reply, if the model's own is not lower. The oldest turns go first."""


class DpoOptimizerSettings(OptimizerSettings):
    lr: float = Field(2e-6, ge=0)
    """AdamW's peak learning rate."""


class SupervisedRecipe(LanguageRecipe):
    data: ExampleDataSettings = ExampleDataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trl: dict[str, Any] = Field(default_factory=dict)
    """The loss's keys in TRL's `SFTConfig` or `DPOConfig`, such as `loss_type`."""

    @field_validator("trl")
    @classmethod
    def _only_shapes_the_loss(cls, given: dict[str, Any]) -> dict[str, Any]:
        if others := given.keys() - set(LOSS_KEYS):
            raise ValueError(f"{min(others)} is not one of the loss's keys, which are {', '.join(LOSS_KEYS)}")
        if "aot" in str(given.get("loss_type")):
            raise ValueError("aot ranks a whole batch, so micro-batches would change its result")
        return given


class SftRecipe(SupervisedRecipe):
    task: Literal["sft"]
    """Teach a language model to write the replies in the data."""

    @property
    def title(self) -> str:
        return f"Fine-tuning {self.model} on examples"


class DpoRecipe(SupervisedRecipe):
    task: Literal["dpo"]
    """Tune a language model directly on preference pairs."""
    beta: float = Field(0.1, gt=0)
    """The higher it is, the closer the model stays to its start."""
    optimizer: DpoOptimizerSettings = DpoOptimizerSettings()

    @property
    def title(self) -> str:
        return f"Tuning {self.model} with DPO"
