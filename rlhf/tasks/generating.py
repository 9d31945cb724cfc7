"""Sampling outside training, as a run's recipe would."""

import torch
from torch import Tensor

from rlhf.core.budget import Budget
from rlhf.errors import UserError
from rlhf.lm.chunked import OldPolicy, token_statistics
from rlhf.lm.hardware import compute_dtype, default_device, reuse_freed_memory
from rlhf.lm.language_model import Episodes
from rlhf.lm.loading import context_length, load_config, load_tokenizer
from rlhf.lm.packing import Ids
from rlhf.lm.placement import Placement
from rlhf.lm.rendering import Renderer
from rlhf.lm.replies import Replies, random_streams
from rlhf.lm.sampler import build_sampler
from rlhf.lm.sizes import token_budget
from rlhf.lm.stops import StopStrings
from rlhf.recipe.evaluating import EvalRecipe
from rlhf.tasks.policy_parts import load_language_model
from rlhf.tasks.samples import Sample


class Writer:
    """A frozen language model, for texts of up to `longest` tokens."""

    def __init__(self, name: str, recipe: EvalRecipe, renderer: Renderer, longest: int) -> None:
        reuse_freed_memory()
        self.model, _ = load_language_model(name, recipe.generation, longest)
        config, device = self.model.trunk.config, default_device()
        self.placement = Placement(device, compute_dtype(recipe.precision, device, config.model_type))
        self.placement.frozen(self.model, self.model.trunk.layers)
        self._budget = Budget(recipe.token_budget or token_budget(config, self.placement.dtype, device))
        self._stops = StopStrings(renderer, recipe.generation.stop)
        self._sampler = build_sampler(
            self.model, renderer.stop_ids(self.model.model), self._budget, self._stops
        )

    def write(self, prompts: list[Ids], uniforms: Tensor) -> tuple[Replies, list[str]]:
        """`uniforms` is [prompts, new tokens]."""
        replies = self._budget.retrying(lambda: self._sampler.sample(prompts, uniforms))
        return self._stops.finish(prompts, replies)

    @torch.no_grad()
    def kl_from(self, other: "Writer", episodes: Episodes) -> list[float]:
        """For each reply, the KL over the whole vocabulary, summed over its tokens."""
        sums, head = torch.zeros(len(episodes.replies)), other.model.head.centred()
        for rows in episodes.split(self._budget.tokens, self.model.trunk, idle=id):
            part = episodes[rows]
            old, features = OldPolicy(head, other.model(part)[1], "new-old"), self.model(part)[1]
            kl = token_statistics(self.model.head, features, part.actions(features.device), old=old).kl.cpu()
            sums[rows.cpu()] = torch.stack([own.sum() for own in kl.split(list(map(len, part.replies)))])
        return sums.tolist()


def generate(name: str, recipe: EvalRecipe, prompts: list[str]) -> list[Sample]:
    """One completion for each prompt. Models that are given the same recipe use the same random numbers."""
    renderer, new_tokens = (
        Renderer(load_tokenizer(recipe.model), recipe.chat),
        recipe.generation.max_new_tokens,
    )
    context = context_length(load_config(name), renderer.tokenizer)
    fitted = [renderer.prompt(prompt, context - new_tokens) for prompt in prompts]
    prompt_ids = [fit.ids[0] for fit in fitted if fit]
    if len(prompt_ids) < len(prompts):
        raise UserError(f"A prompt and {new_tokens} new tokens do not fit the model's {context} tokens.")
    writer = Writer(name, recipe, renderer, max(map(len, prompt_ids)) + new_tokens)
    _, texts = writer.write(prompt_ids, random_streams([recipe.seed], range(len(prompts)), new_tokens))
    return [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, texts, strict=True)]
