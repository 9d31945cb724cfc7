"""`build_model`: the one way in which a model gets its weights, precision, LoRA, device and sharding."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlhf.core.optimizer import Groups, Optimizer
from rlhf.errors import UserError
from rlhf.models.backbone import freeze_lower_layers, layers_of, recompute_activations
from rlhf.models.checks import choose_paths, in_fp32
from rlhf.models.hardware import bears, return_large_blocks
from rlhf.models.language_model import LanguageModel
from rlhf.models.loading import (
    causal_lm_class,
    load_config,
    load_model,
    load_with_new_head,
    quiet_transformers,
)
from rlhf.models.lora import (
    Adapted,
    add_adapters,
    before_merging,
    holds_embeddings,
    load_adapted_classifier,
    load_adapted_language_model,
    merge,
    switch_off_adapters,
)
from rlhf.models.multimodal import freeze_towers, text_backbone
from rlhf.models.placement import Placement, Skeleton
from rlhf.models.policy import Critic
from rlhf.models.quantization import dequantize, is_stored_in_4bit, quantize
from rlhf.models.saving import ModelWriter
from rlhf.models.scorer import Scorer
from rlhf.recipe.paths import adapter_base
from rlhf.recipe.schema import LanguageRecipe, LoraSettings, PolicyRecipe
from rlhf.terminal import note


class Source[Model: LanguageModel | Scorer](Protocol):
    """Where a model's weights come from, and which head it has."""

    @property
    def name(self) -> str: ...

    def load(self, keep_adapter: bool, in_fp32: bool) -> tuple[Model, Adapted | None]:
        """As stored, or `in_fp32`. An adapter is merged, or else returned."""

    def choose_paths(self, module: Model) -> None:
        """Puts the model on the fastest path that passes its check."""


@dataclass
class BuiltModel[Model: LanguageModel | Scorer]:
    """A model where it runs, with what its role needs beside it."""

    module: Model
    placement: Placement
    optimizer: Optimizer | None = None
    reference: Model | None = None
    critic: Critic | None = None
    writer: ModelWriter | None = None
    gather: Callable[[], AbstractContextManager[Model]] | None = None
    """Gives a whole copy of a sharded model, to sample from."""


def build_model[Model: LanguageModel | Scorer](
    source: Source[Model],
    placement: Placement,
    training: LanguageRecipe | None = None,
    reference: bool = False,
    critic: Callable[[Model], Critic] | None = None,
) -> BuiltModel[Model]:
    """A frozen model or, given the recipe that trains it, one with an optimizer.

    `reference` adds a frozen copy of the model at step 0, and `critic` makes a critic for it. With LoRA the
    three are modules over one set of frozen weights.
    """
    if is_stored_in_4bit(load_config(source.name)):
        if training and not training.lora:
            raise UserError(
                f"{source.name} is stored in 4 bits, so it can only be trained with lora: {{rank: 16}}."
            )
        placement = replace(placement, quantized=True)
    elif placement.quantized and isinstance(source, CausalLM | Classifier):
        source = replace(source, name=before_merging(source.name))
    if placement.quantized:
        placement = replace(placement, sharded=False)
    keep_adapter = placement.quantized or bool(training and training.lora)
    # An adapter that is merged into master weights must not be rounded away.
    merges_masters = training is not None and not keep_adapter and adapter_base(source.name) is not None
    module, loaded_adapter = source.load(keep_adapter, merges_masters or placement.loads_in_fp32)
    model, is_classifier = module.model, isinstance(module, Scorer)
    if training is None:
        if is_classifier and not bears(model.config.model_type, placement.dtype):
            placement = replace(placement, dtype=torch.float32)
        module.requires_grad_(False)
        place_and_check(source, module, placement)
        module.set_passes(placement.frozen(module, text_backbone(model)))
        return BuiltModel(module, placement)

    freeze_towers(model)
    freeze_lower_layers(text_backbone(model), training.freeze)
    adapted = None
    if lora := training.lora:
        adapted = (
            _continued(loaded_adapter, lora) if loaded_adapter else add_adapters(model, lora, is_classifier)
        )

    stored = place_and_check(source, module, placement)

    built = BuiltModel(module, placement)
    if reference:
        built.reference = placement.copy(module, trainable=False)
        if lora and not loaded_adapter:
            switch_off_adapters(built.reference)
    built.critic = critic(module) if critic else None
    adds_embeddings = isinstance(source, NewClassifier) and source.adds_embeddings
    with_embeddings = adds_embeddings or bool(loaded_adapter and holds_embeddings(source.name))
    built.writer = ModelWriter(model, adapted, stored, with_embeddings)
    if placement.sharded:
        from rlhf.parallel.fsdp import gathered

        fetch = partial(gathered, dtype=placement.dtype)
        built.gather = partial(Skeleton(module).filled, fetch, placement.device)
    _prepare_for_training(built, training)
    return built


def place_and_check[Model: LanguageModel | Scorer](
    source: Source[Model], module: Model, placement: Placement
) -> dict[Tensor, Tensor]:
    """For a model whose trainable weights are chosen. Returns what `Placement.load` does."""
    layers = nn.ModuleList(layers_of(text_backbone(module.model)) if placement.quantized else [])
    if layers:
        if placement.device.type == "cpu":
            return_large_blocks()
        quantize(layers, placement.device, placement.dtype)
    dequantize(module, but=set(layers.modules()))  # A checkpoint may also have a tower or a pooler in 4 bits.
    stored = placement.load(module)
    with in_fp32(module.model):
        source.choose_paths(module)
    return stored


def _prepare_for_training[Model: LanguageModel | Scorer](
    built: BuiltModel[Model], recipe: LanguageRecipe
) -> None:
    module, critic, placement = built.module, built.critic, built.placement
    separate = critic.backbone if critic else None
    backbones = [text_backbone(module.model), *([text_backbone(separate.layers)] if separate else [])]
    for backbone in backbones if placement.recomputes else ():
        recompute_activations(backbone)

    modules: list[nn.Module] = [module, *([critic] if critic else [])]
    groups = partial(_parameter_groups, module.model, critic, recipe)
    passes, built.optimizer = placement.trainable(modules, backbones, groups, recipe.optimizer)
    module.set_passes(passes)
    if separate:
        separate.passes = passes
    if built.reference:
        built.reference.set_passes(placement.frozen(built.reference, text_backbone(built.reference.model)))


def _parameter_groups(model: PreTrainedModel, critic: Critic | None, recipe: LanguageRecipe) -> Groups:
    """The parameters' names are their keys in a checkpoint."""
    groups = [(dict(model.named_parameters("model")), recipe.optimizer.lr)]
    if critic is not None:
        assert isinstance(recipe, PolicyRecipe)
        settings = recipe.optimizer
        groups.append((dict(critic.named_parameters("critic", recurse=False)), settings.value_head_lr))
        if critic.backbone is not None:
            lr = settings.lr if settings.critic_lr is None else settings.critic_lr
            groups.append((dict(critic.backbone.named_parameters("critic")), lr))
    return groups


def _continued(adapted: Adapted, wanted: LoraSettings) -> Adapted:
    config = adapted.peft_config["default"]
    if (
        wanted.rank not in (config.r, LoraSettings().rank)
        or wanted.alpha not in (None, config.lora_alpha)
        or wanted.modules
    ):
        raise UserError(
            f"lora: the model is an adapter, which keeps its rank of {config.r}, its alpha and its modules. "
            "Write lora: {} to train it on, or lora: null to merge it and train every weight."
        )
    note(f"The model's own adapter, of rank {config.r}, is trained further.")
    return adapted


def critic_from_policy(policy: LanguageModel, placement: Placement, recipe: PolicyRecipe) -> Critic:
    """A value head on the policy, or on a copy of its backbone."""
    # It starts at 0 everywhere, so that a new head adds no noise to the first advantages.
    weight = torch.zeros_like(policy.model.get_output_embeddings().weight[:1])
    if recipe.critic == "shared":
        return Critic(weight)
    if recipe.lora:
        return Critic(weight, backbone=placement.copy(policy.backbone, trainable=True))
    backbone = copy.deepcopy(policy.backbone)
    text_backbone(backbone.layers).requires_grad_(True)
    return Critic(weight, backbone=backbone)


@dataclass(frozen=True)
class CausalLM:
    """A language model, or an adapter on one, for sequences of up to `longest` tokens."""

    name: str
    longest: int
    temperature: float = 1.0
    check: Callable[[LanguageModel], None] | None = None
    """A further start-up check, such as the decode loop's."""

    def load(self, keep_adapter: bool, in_fp32: bool) -> tuple[LanguageModel, Adapted | None]:
        adapted = load_adapted_language_model(self.name, in_fp32) if adapter_base(self.name) else None
        if adapted is None:
            model = load_model(causal_lm_class(load_config(self.name)), self.name, in_fp32)
        else:
            model = adapted.get_base_model() if keep_adapter else merge(adapted).requires_grad_()
        return LanguageModel(model, self.temperature), adapted if keep_adapter else None

    def choose_paths(self, module: LanguageModel) -> None:
        choose_paths(module, self.longest)
        if self.check:
            self.check(module)


@dataclass(frozen=True)
class Classifier:
    """A trained sequence classifier, or an adapter on one. `label` picks one of several outputs."""

    name: str
    longest: int
    label: str | int | None = None

    def load(self, keep_adapter: bool, in_fp32: bool) -> tuple[Scorer, None]:
        if adapter_base(self.name):
            adapted = load_adapted_classifier(self.name, in_fp32)
            model = adapted.get_base_model() if keep_adapter else merge(adapted).eval()
        else:
            model = load_model(AutoModelForSequenceClassification, self.name, in_fp32)
        return Scorer(model, self._label_index(model.config)), None

    def choose_paths(self, module: Scorer) -> None:
        module.choose_path(self.longest)

    def _label_index(self, config: Any) -> int:
        label, names = self.label, [str(config.id2label[index]) for index in range(config.num_labels)]
        if label is None and len(names) == 1:
            return 0
        for choices in ([text.casefold() for text in names], [str(index) for index in range(len(names))]):
            if label is not None and str(label).casefold() in choices:
                return choices.index(str(label).casefold())
        problem = "has several outputs" if label is None else f"has no label {label}"
        raise UserError(f"{self.name} {problem}. Set `label` to the one to reward: {', '.join(names[:20])}.")


@dataclass
class NewClassifier:
    """A pretrained model with one output, to train as a reward model. A reward model keeps its head."""

    name: str
    longest: int
    tokenizer: PreTrainedTokenizerBase
    used_ids: set[int]
    """Every id in the texts that it will be trained on."""
    last_ids: set[int]
    """Those that end one."""
    adds_embeddings: bool = False
    """Whether loading had to add a pad token."""

    def load(self, keep_adapter: bool, in_fp32: bool) -> tuple[Scorer, None]:
        if adapter_base(self.name):
            raise UserError(
                f"model: {self.name} is an adapter, and a reward run needs a whole model. Merge it first."
            )
        config = load_config(self.name)
        is_trained = config.num_labels == 1 and "SequenceClassification" in str(config.architectures)
        config.id2label, config.label2id, config.problem_type = {0: "reward"}, {"reward": 0}, None
        model, _ = load_with_new_head(self.name, in_fp32, config=config)
        if not is_trained and isinstance(getattr(model, "score", None), nn.Linear):
            nn.init.normal_(model.score.weight, std=(model.score.in_features + 1) ** -0.5)
        self._choose_pad_token(model)
        return Scorer(model), None

    def choose_paths(self, module: Scorer) -> None:
        module.choose_path(self.longest)

    def _choose_pad_token(self, model: PreTrainedModel) -> None:
        """Give the model and its tokenizer one pad token, which no text ends in.

        transformers reads a decoder's score at the last token that is not padding. Where texts end in the pad
        token, as when it is also the end of turn, the score would be read one token early.
        """
        tokenizer, size = self.tokenizer, model.get_input_embeddings().num_embeddings
        if tokenizer.pad_token_id in {None, *self.last_ids}:
            unused = set(tokenizer.all_special_ids) - self.used_ids
            spare = tokenizer.convert_ids_to_tokens(min(unused)) if unused else "<|reward_pad|>"
            tokenizer.add_special_tokens({"pad_token": spare})
            if tokenizer.pad_token_id >= size:
                with quiet_transformers():
                    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            model.get_input_embeddings().padding_idx = None  # The old pad token is real, and must be trained.
        # Left padding would shift the positions of models that count them from the start of the row.
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        self.adds_embeddings = tokenizer.pad_token_id >= size
