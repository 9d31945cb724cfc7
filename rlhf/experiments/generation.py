"""Sampling outside training: completions for `rlhf generate`, and scored ones for `rlhf eval`."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.core.seeds import Purpose
from rlhf.core.token_budget import TokenBudget
from rlhf.data.rows import PromptRow
from rlhf.errors import UserError
from rlhf.experiments.statistics import Side, diversity
from rlhf.models.build import Placement, load_language_model
from rlhf.models.chat import Renderer
from rlhf.models.hardware import compute_dtype, default_device, reuse_freed_memory
from rlhf.models.head import OldPolicy, token_statistics
from rlhf.models.language_model import TokenBatch
from rlhf.models.loading import context_length, load_config, load_tokenizer
from rlhf.models.memory import MAX_DECODE_ROWS, token_budget
from rlhf.models.packing import Ids
from rlhf.recipe.schema import EvalRecipe
from rlhf.rewards.combined import CombinedReward
from rlhf.rewards.functions import RewardFunction
from rlhf.rollouts.collector import RenderedPrompt
from rlhf.rollouts.engine import build_sampler
from rlhf.rollouts.episode import Episode
from rlhf.rollouts.sampler import Generations, StopStrings, random_streams
from rlhf.rollouts.samples import Sample, repetition
from rlhf.terminal import counting
from rlhf.trainers.datasets import Prompts, reward_views


class Writer:
    """A frozen language model, for texts of up to `longest` tokens."""

    def __init__(self, name: str, recipe: EvalRecipe, renderer: Renderer, longest: int) -> None:
        reuse_freed_memory()
        self.model, _ = load_language_model(name, recipe.generation, longest)
        config, device = self.model.backbone.config, default_device()
        self.placement = Placement(device, compute_dtype(recipe.precision, device, config.model_type))
        self.placement.frozen(self.model, self.model.backbone.layers)
        self._budget = TokenBudget(recipe.token_budget or token_budget(config, self.placement.dtype, device))
        self._stops = StopStrings(renderer, recipe.generation.stop)
        self._sampler = build_sampler(
            self.model, renderer.stop_ids(self.model.model), self._budget, self._stops
        )

    def write(self, prompts: list[Ids], uniforms: Tensor) -> tuple[Generations, list[str]]:
        """`uniforms` is [prompts, new tokens]."""
        completions = self._budget.retrying(lambda: self._sampler.sample(prompts, uniforms))
        return self._stops.finish(prompts, completions)

    @torch.no_grad()
    def kl_from(self, other: "Writer", episodes: TokenBatch) -> list[float]:
        """For each completion, the KL over the whole vocabulary, summed over its tokens."""
        sums, head = torch.zeros(len(episodes.completions)), other.model.head.centred()
        for rows in episodes.split(self._budget.tokens, self.model.backbone, idle=id):
            part = episodes[rows]
            old, features = OldPolicy(head, other.model(part)[1], "new-old"), self.model(part)[1]
            kl = token_statistics(self.model.head, features, part.actions(features.device), old=old).kl.cpu()
            sums[rows.cpu()] = torch.stack([own.sum() for own in kl.split(list(map(len, part.completions)))])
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


class Evaluation:
    def __init__(
        self, recipe: EvalRecipe, rows: list[PromptRow], functions: dict[str, dict[int, RewardFunction]]
    ) -> None:
        """`functions` are those among each of the recipe's scorers."""
        self.recipe, renderer = recipe, Renderer(load_tokenizer(recipe.model), recipe.chat)
        if recipe.against and _vocabulary(recipe.against) != _vocabulary(recipe.model):
            raise UserError(
                f"{recipe.against} has another vocabulary than {recipe.model}, so it is not its start."
            )
        self.prompts = Prompts(rows, "evaluation", renderer, recipe, reward_views(recipe.scorer_models))
        longest = self.prompts.longest + recipe.generation.max_new_tokens
        self._tuned = Writer(recipe.model, recipe, renderer, longest)
        self._start = Writer(recipe.against, recipe, renderer, longest) if recipe.against else None
        self._scorers = {
            name: CombinedReward(parts, functions[name], self._tuned.placement, recipe.token_budget)
            for name, parts in recipe.scorers.items()
        }

    def sides(self) -> tuple[Side | None, Side]:
        """Before and after, from the same random numbers."""
        before = self._side(self._start, "the starting model") if self._start else None
        return before, self._side(self._tuned, "the model")

    def _side(self, writer: Writer, name: str) -> Side:
        samples, count = self.recipe.samples, len(self.prompts)
        columns, at_once = defaultdict[str, list[Any]](list), max(MAX_DECODE_ROWS // samples, 1)
        for first in counting(range(0, count, at_once), f"Batches from {name}"):
            batch = [self.prompts[row] for row in range(count)[first : first + at_once]]
            for key, values in self._measure(writer, batch, first * samples).items():
                columns[key] += values
        return {key: np.array(values, float).reshape(count, -1) for key, values in columns.items()}

    def _measure(self, writer: Writer, batch: list[RenderedPrompt], first_index: int) -> dict[str, list[Any]]:
        recipe, samples = self.recipe, self.recipe.samples
        repeated = [prompt for prompt in batch for _ in range(samples)]
        prompt_ids, indices = (
            [prompt.ids for prompt in repeated],
            range(first_index, first_index + len(repeated)),
        )
        seed = [recipe.seed, Purpose.COMPARING_MODELS]
        completions, texts = writer.write(
            prompt_ids, random_streams(seed, indices, recipe.generation.max_new_tokens)
        )
        episodes = list(
            map(Episode, [own.row for own in repeated], texts, completions.ids, completions.finished)
        )

        found: dict[str, list[Any]] = {}
        for name, scorer in self._scorers.items():
            scores = scorer(episodes)
            found[name] = [score.total for score in scores]
            for part in scorer.parts if len(scorer.parts) > 1 else ():
                found[f"{name}/{part}"] = [score.parts[part] for score in scores]
        if self._start and writer is self._tuned:
            found["kl"] = writer.kl_from(self._start, TokenBatch(prompt_ids, completions.ids))
        return found | {
            "length": list(map(len, completions.ids)),
            "finished": completions.finished,
            "repetition": list(map(repetition, completions.ids)),
            "diversity": [
                diversity(completions.ids[at : at + samples]) for at in range(0, len(repeated), samples)
            ],
        }


def _vocabulary(name: str) -> tuple[dict[str, int], int]:
    return load_tokenizer(name).get_vocab(), load_config(name).get_text_config().vocab_size
