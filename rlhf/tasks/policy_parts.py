"""The models of a policy run, built from its recipe."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerBase

from rlhf.errors import UserError
from rlhf.lm.check import choose_paths
from rlhf.lm.critic import Critic
from rlhf.lm.language_model import LanguageModel
from rlhf.lm.loading import load_model
from rlhf.recipe.schema import GenerationSettings, PolicyRecipe
from rlhf.reward.model import RewardModel


def load_language_model(
    name: str, settings: GenerationSettings, longest: int, device: torch.device
) -> LanguageModel:
    """In fp32, on the fastest path that gives its own numbers for texts of up to `longest` tokens."""
    model = LanguageModel(load_model(AutoModelForCausalLM, name, device), settings.temperature)
    choose_paths(model, longest)
    return model


def build_critic(recipe: PolicyRecipe, policy: LanguageModel, tokenizer: PreTrainedTokenizerBase) -> Critic:
    if recipe.critic_init == "policy":
        return Critic.from_policy(policy, separate=recipe.critic == "separate")
    name, reward = next((reward.model, reward) for reward in recipe.rewards if reward.model)
    # Loaded anew, since the copy that scores is frozen and may be rounded to bf16.
    source = RewardModel.load(name, "fp32", policy.trunk.device, reward.label)
    trunk = source.scorer.trunk if source.scorer.model.config.num_labels == 1 else None
    if trunk is None or not tokenizer.get_vocab().items() <= source.renderer.tokenizer.get_vocab().items():
        raise UserError(
            f"critic_init: reward needs a decoder with the policy's tokenizer and one output, "
            f"and {name} is not one. Set critic_init to policy."
        )
    head, weight = source.scorer.model.score, reward.weight / source.temperature
    bias = (0.0 if head.bias is None else float(head.bias)) - source.offset
    return Critic(weight * head.weight, weight * bias, trunk.requires_grad_(True))


def parameter_groups(
    recipe: PolicyRecipe, policy: LanguageModel, critic: Critic | None
) -> list[tuple[list[nn.Parameter], float]]:
    settings = recipe.optimizer
    groups = [(list(policy.parameters()), settings.lr)]
    if critic is not None:
        groups.append(([critic.weight, critic.bias], settings.value_head_lr))
    if critic is not None and critic.trunk is not None:
        lr = settings.lr if settings.critic_lr is None else settings.critic_lr
        groups.append((list(critic.trunk.parameters()), lr))
    return groups


def sampling_config(
    settings: GenerationSettings, stop_ids: list[int], tokenizer: PreTrainedTokenizerBase
) -> GenerationConfig:
    """Saved with the model, it makes `generate` sample from the distribution that was trained."""
    return GenerationConfig(
        do_sample=True,
        temperature=settings.temperature,
        top_k=0,
        max_new_tokens=settings.max_new_tokens,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stop_ids or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
