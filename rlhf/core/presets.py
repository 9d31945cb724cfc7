"""An on-policy algorithm is a row of data: an estimator, an objective and a schedule. No torch here."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, field_serializer, model_validator

from rlhf.core.settings import Settings, TrustRegionSettings
from rlhf.user_code import reference_to

Presets = dict[str, dict[str, Any]]

ONE_UPDATE = {"epochs": 1, "minibatches": 1}
_COLUMNS = ("advantage", "objective", "epochs", "minibatches", "whiten", "group_size", "leash")
_ROWS = {
    "reinforce": ("monte-carlo", "score", 1, 1, False, 1, "reward"),
    "a2c": ("gae", "score", 1, 1, True, 1, "reward"),
    "ppo-clip": ("gae", "clip", 2, 1, True, 1, "reward"),
    "ppo-penalty": ("gae", "penalty", 2, 2, True, 1, "reward"),
    "rloo": ("leave-one-out", "score", 1, 1, False, 4, "reward"),
    "grpo": ("standardised", "clip", 1, 1, False, 8, "loss"),
}
ON_TOKENS: Presets = {name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _ROWS.items()}
GROUP_ESTIMATORS = ("leave-one-out", "standardised")


class PresetSettings(Settings):
    """A section whose `name` picks a row of `PRESETS`. The recipe's own keys replace the row's."""

    PRESETS: ClassVar[Presets]

    @model_validator(mode="wrap")
    @classmethod
    def _fill_in_preset(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        preset = cls.PRESETS.get(str(given.get("name")), cls.PRESETS[cls.model_fields["name"].default])
        section = validate(preset | given)
        section.model_fields_set.intersection_update(given)  # The preset's values are defaults.
        return section


class CustomSettings(Settings):
    """An estimator or an objective from the user's own code."""

    use: str | Callable[..., Any]
    args: dict[str, Any] = Field(default_factory=dict)

    @field_serializer("use")
    def _name_code(self, code: str | Callable[..., Any]) -> str:
        return reference_to(code)


# With this, a fault is reported for the form that was given, and not for both.
_BY_FORM = Discriminator(lambda given: "<own>" if isinstance(given, dict | CustomSettings) else "<name>")
_Own = Annotated[CustomSettings, Tag("<own>")]
_EstimatorName = Literal["gae", "monte-carlo", "leave-one-out", "standardised"]
_ObjectiveName = Literal["score", "clip", "penalty"]


class OnPolicySettings(PresetSettings):
    """The keys under `algorithm` that tokens and control share."""

    name: str
    advantage: Annotated[Annotated[_EstimatorName, Tag("<name>")] | _Own, _BY_FORM]
    """`gae`, `monte-carlo`, `leave-one-out`, `standardised`, or `{use: file.py:Name, args: {…}}`."""
    objective: Annotated[Annotated[_ObjectiveName, Tag("<name>")] | _Own, _BY_FORM]
    """`score`, `clip`, `penalty`, or `{use: file.py:Name, args: {…}}`."""
    epochs: int = Field(ge=1)
    """Passes over each rollout."""
    minibatches: int = Field(ge=1)
    """Updates in each pass."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount γ."""
    gae_lambda: float = Field(1.0, ge=0, le=1)
    """GAE's λ. Below 1, early actions learn of a late reward mostly through the critic."""
    baseline: Literal["none", "mean", "learned"] = "mean"
    """What `monte-carlo` subtracts from a return: nothing, the mean over the batch's other rows, or V(s)."""
    whiten: bool
    """Give each rollout's advantages mean 0 and variance 1."""
    aggregate: Literal["tokens", "sequences", "constant"] = "tokens"
    """The loss is a mean over actions, a mean of each row's mean, or a sum over rows × the length limit."""
    clip: float = Field(0.2, gt=0)
    """PPO-Clip's ε: the ratio counts between 1 − ε and 1 + ε."""
    clip_high: float | None = Field(None, gt=0)
    """A separate ε for the upper clip."""
    trust_region: TrustRegionSettings = TrustRegionSettings()
    value_weight: float = Field(0.1, ge=0)
    """The weight of the critic's loss."""
    value_clip: float | None = Field(None, gt=0)
    """How far, in units of reward, a value may move in one rollout before its gradient stops."""
    entropy_bonus: float = Field(0.0, ge=0)
    """The weight of a bonus for the policy's entropy."""

    @model_validator(mode="after")
    def _penalty_needs_two_updates(self) -> Self:
        if self.objective == "penalty" and self.epochs * self.minibatches == 1:
            raise ValueError(
                "the KL penalty has no gradient in a rollout's first update: raise epochs or minibatches"
            )
        return self


class TokenAlgorithmSettings(OnPolicySettings):
    """The keys under `algorithm` for `task: policy`."""

    PRESETS = ON_TOKENS

    name: Literal["reinforce", "a2c", "ppo-clip", "ppo-penalty", "rloo", "grpo"] = "ppo-clip"
    """The preset."""
    group_size: int = Field(ge=1)
    """Completions for each prompt."""
    leash: Literal["reward", "loss"]
    """Whether `reference_kl` is subtracted from each token's reward, or added to its loss."""

    @model_validator(mode="after")
    def _groups_have_members(self) -> Self:
        if self.advantage in GROUP_ESTIMATORS and self.group_size < 2:
            raise ValueError(f"{self.advantage} compares a prompt's completions: set group_size to 2 or more")
        return self
