"""Building a model for a role: its weights, precision, LoRA, device and sharding."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlhf.core.optimizer import Groups, Optimizer
from rlhf.core.settings import OptimizerSettings
from rlhf.errors import UserError
from rlhf.models.backbone import freeze_lower_layers, layers_of, recompute_activations
from rlhf.models.checks import choose_paths
from rlhf.models.hardware import release_freed_memory
from rlhf.models.language_model import LanguageModel
from rlhf.models.loading import load_config, load_model, quiet_transformers
from rlhf.models.lora import Adapted, add_adapters, load_adapted_language_model, switch_off_adapters
from rlhf.models.policy import Critic
from rlhf.parallel.collectives import Passes
from rlhf.recipe.paths import adapter_base
from rlhf.recipe.schema import GenerationSettings, LanguageRecipe, LoraSettings, PolicyRecipe
from rlhf.rewards.model import RewardModel
from rlhf.terminal import note

Module = TypeVar("Module", bound=nn.Module)


def copy_with(module: Module, make: Callable[[nn.Parameter], nn.Parameter]) -> Module:
    """`make` gives what stands for each parameter, which may be the parameter itself. Ties are kept."""
    return copy.deepcopy(module, {id(parameter): make(parameter) for parameter in module.parameters()})


class Skeleton(Generic[Module]):
    """A model without its weights. It is taken before sharding, after which a model cannot be copied."""

    def __init__(self, module: Module) -> None:
        self._source, self._empty = module, copy_with(module, _nothing)

    @contextmanager
    def filled(self, fetch: Callable[[nn.Parameter], Tensor], device: torch.device) -> Iterator[Module]:
        """A plain model, which holds what `fetch` gives for each of the original's present parameters."""
        whole = copy_with(self._empty, _nothing).to(device)
        parameters = list(whole.parameters())
        for own, original in zip(parameters, self._source.parameters(), strict=True):
            own.data = fetch(original)
        try:
            yield whole
        finally:
            for own in parameters:
                own.data = own.new_empty(0)


def _nothing(_: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty(0), requires_grad=False)


@dataclass(frozen=True)
class Placement:
    """In each method, `bases` are the models' stacks of layers without their heads."""

    device: torch.device
    dtype: torch.dtype
    sharded: bool = False

    def frozen(self, model: nn.Module, base: nn.Module) -> Passes:
        """For a model that never learns and is never saved."""
        # `module.to` would cast buffers too, and rotary frequencies must stay in fp32.
        for parameter in model.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(self.dtype)
        return self._place([model], [base])

    def learning(
        self,
        models: Sequence[nn.Module],
        bases: Sequence[nn.Module],
        groups: Callable[[], Groups],
        settings: OptimizerSettings,
    ) -> tuple[Passes, Optimizer]:
        """`groups` is called late, since sharding replaces the parameters."""
        if self.sharded:
            from rlhf.parallel.fsdp import ShardedOptimizer

            return self._place(models, bases), ShardedOptimizer(groups(), settings)
        weights = Optimizer(groups(), settings, self.dtype, self.device)
        for module in nn.ModuleList(bases).modules() if self.device.type == "cpu" else ():
            if isinstance(module, nn.Embedding):
                module.sparse = True  # Or else each micro-batch fills, casts and adds a whole table.
        return self._place(models, bases), weights

    def copy(self, model: Module, learns: bool) -> Module:
        """It shares the frozen weights of the original, except when sharded: FSDP2 gives each one owner."""

        def make(parameter: nn.Parameter) -> nn.Parameter:
            if not (parameter.requires_grad or self.sharded):
                return parameter
            data = parameter.detach().to(torch.float32 if learns else self.dtype, copy=True)
            return nn.Parameter(data, learns and parameter.requires_grad)

        return copy_with(model, make)

    def _place(self, models: Sequence[nn.Module], bases: Sequence[nn.Module]) -> Passes:
        passes = Passes()
        if self.sharded:
            from rlhf.parallel.fsdp import ShardedPasses

            layers = [layer for base in bases for layer in layers_of(base)]
            passes = ShardedPasses(models, layers, self.dtype, self.device)
        else:
            nn.ModuleList(models).to(self.device)
        release_freed_memory()
        return passes


def load_causal_model(name: str, keep_adapter: bool = False) -> tuple[PreTrainedModel, Adapted | None]:
    """If `name` is an adapter, that is merged in or else returned too."""
    if not adapter_base(name):
        return load_model(AutoModelForCausalLM, name), None
    adapted = load_adapted_language_model(name)
    if keep_adapter:
        return adapted.get_base_model(), adapted
    return adapted.merge_and_unload().requires_grad_(True), None


def load_language_model(
    name: str, settings: GenerationSettings, longest: int, keep_adapter: bool = False
) -> tuple[LanguageModel, Adapted | None]:
    """The same, on the fastest path that gives its own numbers up to `longest` tokens."""
    model, adapted = load_causal_model(name, keep_adapter)
    language_model = LanguageModel(model, settings.temperature)
    choose_paths(language_model, longest)
    return language_model, adapted


def adapt(model: PreTrainedModel, given: Adapted | None, recipe: LanguageRecipe) -> Adapted | None:
    """Freeze what the recipe freezes. With LoRA, the model's `given` adapter learns, or else a new one."""
    freeze_lower_layers(model.base_model, recipe.freeze)
    if recipe.lora is None:
        return None
    return _continued(given, recipe.lora) if given else add_adapters(model, recipe.lora)


def frozen_start(
    model: Module, placement: Placement, recipe: LanguageRecipe, given: Adapted | None
) -> Module:
    """The model as it is at step 0, for a reference."""
    reference = placement.copy(model, learns=False)
    if recipe.lora and given is None:
        switch_off_adapters(reference)
    return reference


class PolicyModels:
    """Policy, reference and critic. With LoRA they are three modules over one set of frozen weights."""

    def __init__(
        self,
        recipe: PolicyRecipe,
        placement: Placement,
        tokenizer: PreTrainedTokenizerBase,
        longest: int,
        uses_critic: bool,
    ) -> None:
        self.recipe = recipe
        self.policy, given = load_language_model(recipe.model, recipe.generation, longest, bool(recipe.lora))
        adapted = adapt(self.policy.model, given, recipe)
        has_kl_penalty = recipe.reference_kl.coefficient > 0
        self.reference = frozen_start(self.policy, placement, recipe, given) if has_kl_penalty else None
        self.critic = self._build_critic(placement, tokenizer) if uses_critic else None
        self.to_save = Skeleton(adapted or self.policy.model)
        self.to_sample = Skeleton(self.policy) if placement.sharded else None
        self._place(placement)

    def _place(self, placement: Placement) -> None:
        models: list[LanguageModel | Critic] = [self.policy, *([self.critic] if self.critic else [])]
        backbones = [model.backbone for model in models if model.backbone is not None]
        bases = [backbone.layers for backbone in backbones]
        for base in bases if self.recipe.activation_checkpointing else ():
            recompute_activations(base)
        passes, self.optimizer = placement.learning(models, bases, self._groups, self.recipe.optimizer)
        for backbone in backbones:
            backbone.passes = passes
        # Last, so that a weight that it shares has its fp32 value kept before it is rounded.
        if self.reference:
            self.reference.backbone.passes = placement.frozen(self.reference, self.reference.backbone.layers)

    def _groups(self) -> Groups:
        settings, critic = self.recipe.optimizer, self.critic
        groups = [(dict(self.policy.model.named_parameters("model")), settings.lr)]
        if critic is not None:
            groups.append((dict(critic.named_parameters("critic", recurse=False)), settings.value_head_lr))
        if critic is not None and critic.backbone is not None:
            lr = settings.lr if settings.critic_lr is None else settings.critic_lr
            groups.append((dict(critic.backbone.named_parameters("critic")), lr))
        return groups

    def _build_critic(self, placement: Placement, tokenizer: PreTrainedTokenizerBase) -> Critic:
        recipe = self.recipe
        if recipe.critic_init == "reward":
            return _critic_from_reward(recipe, tokenizer)
        # It starts at 0 everywhere, so that a new head adds no noise to the first advantages.
        weight = torch.zeros_like(self.policy.model.get_output_embeddings().weight[:1])
        if recipe.critic == "shared":
            return Critic(weight)
        backbone = self.policy.backbone
        return Critic(
            weight,
            backbone=placement.copy(backbone, learns=True)
            if recipe.lora
            else copy.deepcopy(backbone).requires_grad_(True),
        )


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
    note(f"The model's own adapter, of rank {config.r}, goes on learning.")
    return adapted


def _critic_from_reward(recipe: PolicyRecipe, tokenizer: PreTrainedTokenizerBase) -> Critic:
    name, reward = next((reward.model, reward) for reward in recipe.rewards if reward.model)
    # Loaded anew, since the copy that scores is frozen and may be rounded to bf16.
    source = RewardModel.load(name, "fp32", "cpu", reward.label)
    backbone = source.scorer.backbone if source.scorer.model.config.num_labels == 1 else None
    if backbone is None or not tokenizer.get_vocab().items() <= source.renderer.tokenizer.get_vocab().items():
        raise UserError(
            f"critic_init: reward needs a decoder with the policy's tokenizer and one output, "
            f"and {name} is not one. Set critic_init to policy."
        )
    backbone.requires_grad_(True)
    if recipe.lora:
        add_adapters(backbone.layers, recipe.lora)
    head, weight = source.scorer.model.score, reward.weight / source.temperature
    bias = (0.0 if head.bias is None else float(head.bias)) - source.offset
    return Critic(weight * head.weight, weight * bias, backbone)


def token_config(
    stop_ids: list[int], tokenizer: PreTrainedTokenizerBase, **sampling: Any
) -> GenerationConfig:
    """For a saved model. A checkpoint's own settings were for other weights, and may not even be valid."""
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stop_ids or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        **sampling,
    )


def load_with_score_head(name: str) -> PreTrainedModel:
    """In fp32, with one output. A model that is already a reward model keeps its head."""
    if adapter_base(name):
        raise UserError(
            f"model: {name} is an adapter, and a reward run starts from a whole model. Merge it first."
        )
    config = load_config(name)
    is_trained = config.num_labels == 1 and "SequenceClassification" in str(config.architectures)
    config.id2label, config.label2id, config.problem_type = {0: "reward"}, {"reward": 0}, None
    model = load_model(AutoModelForSequenceClassification, name, new_head=True, config=config)
    if not is_trained and isinstance(getattr(model, "score", None), torch.nn.Linear):
        torch.nn.init.normal_(model.score.weight, std=(model.score.in_features + 1) ** -0.5)
    return model


def choose_pad_token(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, used: set[int], last: set[int]
) -> bool:
    """Give the model and its tokenizer one pad token, which no text ends in. Returns whether it is a new one.

    transformers reads a decoder's score at the last token that is not padding. Where texts end in the pad
    token, as when it is also the end of turn, the score would be read one token early.
    `used` holds every id of the texts, and `last` those that end one.
    """
    size = model.get_input_embeddings().num_embeddings
    if tokenizer.pad_token_id in {None, *last}:
        unused = set(tokenizer.all_special_ids) - used
        spare = tokenizer.convert_ids_to_tokens(min(unused)) if unused else "<|reward_pad|>"
        tokenizer.add_special_tokens({"pad_token": spare})
        if tokenizer.pad_token_id >= size:
            with quiet_transformers():
                model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.get_input_embeddings().padding_idx = None  # The old pad token is a real one, and must learn.
    # Left padding would shift the positions of models that count them from the start of the row.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return tokenizer.pad_token_id >= size
