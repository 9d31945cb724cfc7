"""The optimizer's and the KL controllers' keys. No torch here, so that recipes are checked at once."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Settings(BaseModel):
    """A section of a recipe. Unknown keys are errors, and docstrings are the help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class OptimizerSettings(Settings):
    """The keys under `optimizer`."""

    lr: float = Field(2e-5, ge=0)
    """AdamW's peak learning rate."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls after the warm-up. `linear` and `cosine` end at 0."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises to its peak."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's two decay rates."""
    eps: float = Field(1e-8, gt=0)
    """Adam's ε."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradients are scaled down to this norm, a critic's apart from the policy's."""

    @model_validator(mode="after")
    def _betas_are_decay_rates(self) -> Self:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("each of betas must be at least 0 and below 1")
        return self


class TrustRegionSettings(Settings):
    """The keys under `algorithm.trust_region`."""

    target: float = Field(0.01, gt=0)
    """PPO-Penalty's target for d, the KL between the updated and the collecting policy, in nats an action."""
    coefficient: float = Field(1.0, ge=1e-4, le=1e4)
    """The penalty's starting weight β. It halves or doubles to keep d near the target."""
    direction: Literal["new-old", "old-new"] = "new-old"
    """KL(new ‖ old), or KL(old ‖ new) as in the PPO paper."""


class KLPenaltySettings(Settings):
    """The keys under `reference_kl`."""

    coefficient: float = Field(0.05, ge=0)
    """β, the price of a nat of KL from the starting model. At 0, no reference model is loaded."""
    target: float | None = Field(None, gt=0)
    """KL from the starting model, in nats a completion, that β adapts toward. `null` holds β fixed."""
    horizon: float | None = Field(None, ge=1)
    """Steps in which β can move by about a fifth. The default is a twentieth of the run, and at least 2."""

    @model_validator(mode="after")
    def _target_needs_a_coefficient(self) -> Self:
        if self.target is not None and self.coefficient == 0:
            raise ValueError("a coefficient of 0 cannot adapt: give one above 0, or set target to null")
        return self
