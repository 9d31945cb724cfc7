"""The keys of every recipe, and of the tasks on language models. The algorithm's are in `core.presets`."""

import datetime
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from rlhf.core.presets import TokenAlgorithmSettings
from rlhf.core.settings import KLPenaltySettings, OptimizerSettings, Settings
from rlhf.recipe.data import (
    DataSettings,
    ExampleDataSettings,
    PairDataSettings,
    PromptDataSettings,
    SftDataSettings,
)
from rlhf.recipe.rewards import EvaluationSettings, Quantization, RewardSettings

Precision = Literal["auto", "bf16", "fp16", "fp32"]


class ChatSettings(Settings):
    """How messages become a model's input."""

    system: str | None = None
    """A system prompt, for rows that have none."""
    template: str | None = None
    """A Jinja chat template, or a file that holds one, in place of the tokenizer's."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`."""
    date: datetime.date | None = None
    """The day that the template takes for today, as in `2026-03-31`. The default is the run's first day."""
    text_pair: bool | None = None
    """Whether a reward model gets prompt and completion as a text pair. By default, a new encoder does."""
    max_refused: float = Field(0.05, ge=0, le=1)
    """The share of training rows to leave out if the template cannot express them. More is an error."""


class GenerationSettings(Settings):
    """How completions are sampled."""

    max_new_tokens: int = Field(64, ge=1)
    """A completion is truncated at this length."""
    temperature: float = Field(1.0, gt=0)
    """It is part of the policy: samples, log-probabilities and KL all use it."""
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field(default_factory=list)
    """A completion also ends once it holds one of these strings. Rewards get the text before it."""
    truncated: Literal["score", "penalise", "mask"] = "score"
    """A truncated completion is scored as it stands, scored minus a penalty, or left out of the update."""
    truncation_penalty: float = Field(1.0, ge=0)
    """What `penalise` takes off the reward."""


class LossSettings(Settings):
    """The loss of a reward model."""

    margin_scale: float | None = Field(None, ge=0)
    """Multiplies a pair's margin, or else its scores' gap. Unset, a margin counts once and scores do not."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of labels that are taken to be wrong."""
    centring: float = Field(0.0, ge=0)
    """The weight of (chosen + rejected)², which holds each prompt's scores near 0. Try 0.01."""


class LoraSettings(Settings):
    """Low-rank adapters."""

    rank: int = Field(16, ge=1, le=4096)
    """The rank of each adapter."""
    alpha: int | None = Field(None, ge=1)
    """An adapter's output is scaled by `alpha`/`rank`. The default is twice the rank."""
    modules: list[str] | None = None
    """The linear layers to adapt, such as `[q_proj, v_proj]`. The default is all of them."""


class PolicyOptimizerSettings(OptimizerSettings):
    """The optimizer of a policy and its critic."""

    lr: float = Field(3e-6, ge=0)
    """AdamW's peak learning rate."""
    critic_lr: float | None = Field(None, ge=0)
    """The peak rate of a separate critic's backbone. The default is `lr`."""
    value_head_lr: float = Field(3e-4, ge=0)
    """The peak rate of the critic's head, which has more to learn than pretrained weights do."""
    eps: float = Field(1e-5, gt=0)
    """Adam's ε."""


class CheckpointSettings(Settings):
    """When checkpoints are written, and how many are kept."""

    every_steps: int | None = Field(None, ge=1)
    """Steps between checkpoints."""
    every_minutes: float | None = Field(10, gt=0)
    """Minutes between checkpoints, or longer if saving would take over 5% of the time."""
    keep: int = Field(2, ge=0)
    """How many of the newest are kept. At 0 none are written, and the run cannot be resumed or extended."""


class Recipe(Settings):
    """The keys of every task."""

    task: str
    output: str | None = None
    """The run's folder. The default is `runs/` and the recipe's name."""
    seed: int = Field(0, ge=0, lt=2**32)
    """It decides the order of the data, new weights and every sample."""
    stages: dict[str, SerializeAsAny["Recipe"]] = Field(default_factory=dict)
    """Recipes that run first, by name. Each is a recipe's keys, or its file or name."""
    start_from: str | None = None
    """Another run, whose newest checkpoint this one starts from. `--from` is short for it."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    processes: int | None = Field(None, ge=1, le=256)
    """Start this many processes on this machine, each with a GPU or a share of the cores, for all stages."""
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"
    """Each process holds whole models, or a shard of them. `auto` shards when whole ones would not fit."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    """Where metrics also go: any of `tensorboard`, `wandb` and `mlflow`. Each needs its own package."""
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For `rlhf compare`: each variant's label, and the keys that it changes."""

    @property
    def title(self) -> str:
        """What the run does, for the terminal."""
        raise NotImplementedError


class LanguageRecipe(Recipe):
    """The keys of every task on a language model."""

    model: str
    """The model to start from: a folder, a Hub id or `stage:NAME`. For a policy, also an adapter's folder."""
    steps: int | None = Field(None, ge=1)
    """The run's length in batches."""
    epochs: float | None = Field(None, gt=0)
    """The run's length in passes over the data, in place of `steps`. With neither, it is one pass."""
    batch_size: int = Field(16, ge=1)
    """Completions, examples or pairs in a step, over all processes. A reward batch can hold fewer."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, or fp16 on an older GPU, if the model's family bears it."""
    token_budget: int | None = Field(None, ge=1)
    """Tokens in a micro-batch. The default suits the memory that is left; the result stays the same."""
    freeze: float = Field(0.0, ge=0, lt=1)
    """The share of the lowest layers that are frozen. Above 0, the embeddings are frozen too."""
    activation_checkpointing: bool | None = None
    """Compute each layer again in the backward pass, to save memory. By default, only if memory is short."""
    lora: LoraSettings | None = None
    """Train low-rank adapters, as in `{rank: 16}`. The default `optimizer.lr` is then ten times as high."""
    quantization: Quantization | None = None
    """With `lora`, hold the frozen linear layers in 4 bits, which is QLoRA. It needs bitsandbytes."""
    chat: ChatSettings = ChatSettings()
    data: DataSettings
    optimizer: OptimizerSettings

    @model_validator(mode="wrap")
    @classmethod
    def _raise_lr_for_lora(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        has_lora = isinstance(given, dict) and given.get("lora") is not None
        if not (has_lora and isinstance(optimizer := given.get("optimizer", {}), dict)) or "lr" in optimizer:
            return validate(given)
        lr = round(10 * cls.model_fields["optimizer"].default.lr, 12)
        recipe = validate(given | {"optimizer": optimizer | {"lr": lr}})
        recipe.optimizer.model_fields_set.discard("lr")  # It is still a default.
        return recipe

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        return self

    @model_validator(mode="after")
    def _can_quantize(self) -> Self:
        if self.quantization and self.lora is None:
            raise ValueError(
                "quantization needs lora, as in {rank: 16}, since weights in 4 bits cannot be trained"
            )
        if self.quantization and self.sharding == "fsdp":
            raise ValueError("weights in 4 bits cannot be sharded, so quantization needs sharding: ddp")
        return self

    def step_count(self, rows: int, rows_in_step: int) -> int:
        return self.steps or math.ceil((self.epochs or 1) * rows / rows_in_step)


class RewardRecipe(LanguageRecipe):
    """The keys of `task: reward`."""

    task: Literal["reward"]
    """Train a reward model on preference pairs, thumbs or ratings."""
    data: PairDataSettings = PairDataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    loss: LossSettings = LossSettings()
    keep: Literal["best", "last"] = "best"
    """The saved model is the one with the lowest calibrated loss on the validation pairs, or the last."""
    validate_every: int | None = Field(None, ge=1)
    """Steps between passes over the validation pairs. The default is a quarter of the run."""

    @property
    def title(self) -> str:
        return f"Training a reward model from {self.model}"


class PolicyRecipe(LanguageRecipe):
    """The keys of `task: policy`."""

    task: Literal["policy"]
    """Tune a language model against rewards."""
    data: PromptDataSettings = PromptDataSettings()
    rewards: list[RewardSettings] = Field(min_length=1)
    algorithm: TokenAlgorithmSettings = TokenAlgorithmSettings.model_validate({})
    critic: Literal["shared", "separate"] = "shared"
    """A value head on the policy, or a model of its own. An estimator that needs no critic builds none."""
    critic_init: Literal["policy", "reward"] = "policy"
    """Where a separate critic starts. `reward` is the first reward model, which needs the same tokenizer."""
    reference_kl: KLPenaltySettings = KLPenaltySettings()
    generation: GenerationSettings = GenerationSettings()
    optimizer: PolicyOptimizerSettings = PolicyOptimizerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    @property
    def reward_models(self) -> list[str]:
        return [name for reward in self.rewards for name in reward.models]

    @property
    def judge_models(self) -> list[str]:
        return self.evaluation.judge.models if self.evaluation.judge else []

    @property
    def scorer_models(self) -> list[str]:
        return self.reward_models + self.judge_models

    @property
    def title(self) -> str:
        return f"Tuning {self.model} with {self.algorithm.name}"

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        if self.batch_size % self.algorithm.group_size:
            raise ValueError(
                f"batch_size must be a multiple of algorithm.group_size ({self.algorithm.group_size})"
            )
        if self.batch_size < self.algorithm.minibatches:
            raise ValueError("batch_size must be at least algorithm.minibatches")
        if self.critic_init == "reward" and self.critic != "separate":
            raise ValueError("critic_init: reward needs critic: separate")
        if self.critic_init == "reward" and not any(reward.model for reward in self.rewards):
            raise ValueError("critic_init: reward needs a model among the rewards")
        return self


class SftLossSettings(Settings):
    """The keys under `trl` for SFT. `chunked_nll` is `nll`."""

    loss_type: Literal["nll", "dft", "chunked_nll"] = "nll"


MarginLoss = Literal["sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "exo_pair", "discopop", "udpo"]
RewardLoss = Literal["sppo_hard", "bco_pair", "nca_pair", "apo_zero", "apo_down"]


class DpoLossSettings(Settings):
    """The keys under `trl` for DPO."""

    loss_type: list[Literal[MarginLoss, RewardLoss, "sft"]] = Field(["sigmoid"], min_length=1)
    loss_weights: list[float] | None = None
    label_smoothing: float = Field(0.0, ge=0, le=1)
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    ld_alpha: float | None = None
    use_weighting: bool = False

    @property
    def weighted_losses(self) -> list[tuple[str, float]]:
        return list(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))

    @field_validator("loss_type", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _suit_each_other(self) -> Self:
        names, smoothing = set(self.loss_type), self.label_smoothing
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError("loss_weights needs one number for each of loss_type")
        if self.f_divergence_type != "reverse_kl" and (others := names & set(get_args(RewardLoss))):
            raise ValueError(f"{min(others)} is defined only for f_divergence_type: reverse_kl")
        if "exo_pair" in names and smoothing == 0:
            raise ValueError("exo_pair needs a label_smoothing above 0, such as 0.001")
        if names & {"robust", "udpo"} and smoothing >= 0.5:
            raise ValueError("label_smoothing must be below 0.5")
        return self


class DpoOptimizerSettings(OptimizerSettings):
    """The optimizer of DPO, with its lower rate."""

    lr: float = Field(2e-6, ge=0)
    """AdamW's peak learning rate."""


class SupervisedRecipe(LanguageRecipe):
    """The keys that SFT and DPO share."""

    LOSS: ClassVar[type[Settings]]

    data: ExampleDataSettings = ExampleDataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trl: dict[str, Any] = Field(default_factory=dict)
    """The loss's keys, as TRL's `SFTConfig` or `DPOConfig` names them, such as `loss_type`."""

    @field_validator("trl")
    @classmethod
    def _only_shapes_the_loss(cls, given: dict[str, Any]) -> dict[str, Any]:
        if others := given.keys() - cls.LOSS.model_fields.keys():
            known = ", ".join(cls.LOSS.model_fields)
            raise ValueError(f"{min(others)} is not one of the loss's keys, which are {known}")
        if "aot" in str(given.get("loss_type")):
            raise ValueError("aot ranks a whole batch, so micro-batches would change its result")
        cls.LOSS.model_validate(given)
        return given


class SftRecipe(SupervisedRecipe):
    """The keys of `task: sft`."""

    LOSS = SftLossSettings

    task: Literal["sft"]
    """Teach a language model to write the completions in the data."""
    data: SftDataSettings = SftDataSettings()

    @property
    def loss(self) -> SftLossSettings:
        return SftLossSettings.model_validate(self.trl)

    @property
    def title(self) -> str:
        return f"Fine-tuning {self.model} on examples"


class DpoRecipe(SupervisedRecipe):
    """The keys of `task: dpo`."""

    LOSS = DpoLossSettings

    task: Literal["dpo"]
    """Tune a language model directly on preference pairs."""
    beta: float = Field(0.1, gt=0)
    """The higher it is, the closer the model stays to its start."""
    optimizer: DpoOptimizerSettings = DpoOptimizerSettings()

    @property
    def loss(self) -> DpoLossSettings:
        return DpoLossSettings.model_validate(self.trl)

    @property
    def title(self) -> str:
        return f"Tuning {self.model} with DPO"


class EvalRecipe(Settings):
    """The keys of `rlhf eval` and `rlhf generate`."""

    model: str
    against: str | None = None
    samples: int = Field(8, ge=1, le=256)
    passing: float | None = None
    data: PromptDataSettings = PromptDataSettings()
    rewards: list[RewardSettings] = Field(default_factory=list)
    evaluation: EvaluationSettings = EvaluationSettings()
    chat: ChatSettings = ChatSettings()
    generation: GenerationSettings = GenerationSettings()
    precision: Precision = "auto"
    quantization: Quantization | None = None
    token_budget: int | None = Field(None, ge=1)
    seed: int = Field(0, ge=0, lt=2**32)

    @property
    def scorers(self) -> dict[str, list[RewardSettings]]:
        """The reward and the judge, where there is one."""
        judge = self.evaluation.judge
        return {
            name: parts for name, parts in (("reward", self.rewards), ("judge", judge and [judge])) if parts
        }

    @property
    def scorer_models(self) -> list[str]:
        return [name for parts in self.scorers.values() for part in parts for name in part.models]
