"""The models of a policy run, built from its recipe."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.core.weights import Groups
from rlhf.errors import UserError
from rlhf.lm.check import choose_paths
from rlhf.lm.copies import Module, Skeleton
from rlhf.lm.critic import Critic
from rlhf.lm.language_model import LanguageModel
from rlhf.lm.layers import freeze_lower_layers, recompute_activations
from rlhf.lm.loading import load_model
from rlhf.lm.lora import Adapted, add_adapters, load_adapted_language_model, switch_off_adapters
from rlhf.lm.placement import Placement
from rlhf.recipe.paths import adapter_base
from rlhf.recipe.schema import GenerationSettings, LanguageRecipe, LoraSettings, PolicyRecipe
from rlhf.reward.model import RewardModel
from rlhf.terminal import note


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
        has_leash = recipe.reference_kl.coefficient > 0
        self.reference = frozen_start(self.policy, placement, recipe, given) if has_leash else None
        self.critic = self._build_critic(placement, tokenizer) if uses_critic else None
        self.to_save = Skeleton(adapted or self.policy.model)
        self.to_sample = Skeleton(self.policy) if placement.sharded else None
        self._place(placement)

    def _place(self, placement: Placement) -> None:
        models: list[LanguageModel | Critic] = [self.policy, *([self.critic] if self.critic else [])]
        trunks = [model.trunk for model in models if model.trunk is not None]
        bases = [trunk.layers for trunk in trunks]
        for base in bases if self.recipe.activation_checkpointing else ():
            recompute_activations(base)
        passes, self.weights = placement.learning(models, bases, self._groups, self.recipe.optimizer)
        for trunk in trunks:
            trunk.passes = passes
        # Last, so that a weight that it shares has its fp32 value kept before it is rounded.
        if self.reference:
            self.reference.trunk.passes = placement.frozen(self.reference, self.reference.trunk.layers)

    def _groups(self) -> Groups:
        settings, critic = self.recipe.optimizer, self.critic
        groups = [(dict(self.policy.model.named_parameters("model")), settings.lr)]
        if critic is not None:
            groups.append((dict(critic.named_parameters("critic", recurse=False)), settings.value_head_lr))
        if critic is not None and critic.trunk is not None:
            lr = settings.lr if settings.critic_lr is None else settings.critic_lr
            groups.append((dict(critic.trunk.named_parameters("critic")), lr))
        return groups

    def _build_critic(self, placement: Placement, tokenizer: PreTrainedTokenizerBase) -> Critic:
        recipe = self.recipe
        if recipe.critic_init == "reward":
            return _critic_from_reward(recipe, tokenizer)
        # It starts at 0 everywhere, so that a new head adds no noise to the first advantages.
        weight = torch.zeros_like(self.policy.model.get_output_embeddings().weight[:1])
        if recipe.critic == "shared":
            return Critic(weight)
        trunk = self.policy.trunk
        return Critic(
            weight,
            trunk=placement.copy(trunk, learns=True)
            if recipe.lora
            else copy.deepcopy(trunk).requires_grad_(True),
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
    trunk = source.scorer.trunk if source.scorer.model.config.num_labels == 1 else None
    if trunk is None or not tokenizer.get_vocab().items() <= source.renderer.tokenizer.get_vocab().items():
        raise UserError(
            f"critic_init: reward needs a decoder with the policy's tokenizer and one output, "
            f"and {name} is not one. Set critic_init to policy."
        )
    trunk.requires_grad_(True)
    if recipe.lora:
        add_adapters(trunk.layers, recipe.lora)
    head, weight = source.scorer.model.score, reward.weight / source.temperature
    bias = (0.0 if head.bias is None else float(head.bias)) - source.offset
    return Critic(weight * head.weight, weight * bias, trunk)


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
