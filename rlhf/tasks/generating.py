"""Sampling outside training, as a run's recipe would."""

from rlhf.core.budget import Budget
from rlhf.errors import UserError
from rlhf.lm.hardware import compute_dtype, default_device
from rlhf.lm.loading import context_length, load_config, load_tokenizer
from rlhf.lm.placement import Placement
from rlhf.lm.rendering import Renderer
from rlhf.lm.replies import random_streams
from rlhf.lm.sampler import build_sampler
from rlhf.lm.sizes import token_budget
from rlhf.recipe.schema import PolicyRecipe
from rlhf.tasks.policy_parts import load_language_model
from rlhf.tasks.samples import Sample


def generate(
    name: str, tokenizer_name: str, recipe: PolicyRecipe, prompts: list[str], new_tokens: int, seed: int
) -> list[Sample]:
    """One completion for each prompt. Models that are given the same seed use the same random numbers."""
    renderer = Renderer(load_tokenizer(tokenizer_name), recipe.chat.model_copy(update={"template": None}))
    config = load_config(name)
    context = context_length(config, renderer.tokenizer)
    fitted = [renderer.prompt(prompt, context - new_tokens) for prompt in prompts]
    prompt_ids = [fit.ids[0] for fit in fitted if fit]
    if len(prompt_ids) < len(prompts):
        raise UserError(f"A prompt and {new_tokens} new tokens do not fit the model's {context} tokens.")

    device = default_device()
    placement = Placement(device, compute_dtype(recipe.precision, device, config.model_type))
    model, _ = load_language_model(name, recipe.generation, max(map(len, prompt_ids)) + new_tokens)
    placement.frozen(model, model.trunk.layers)
    budget = Budget(token_budget(model.trunk.config, placement.dtype, device))
    sampler = build_sampler(model, renderer.stop_ids(model.model), budget)
    replies = sampler.sample(prompt_ids, random_streams([seed], range(len(prompts)), new_tokens))
    texts = map(renderer.decode_reply, prompt_ids, replies.without_stops)
    return [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, texts, strict=True)]
