"""Sampling outside training: completions for `rlhf generate`, and scored ones for `rlhf eval`."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from rlhf.core.seeds import Purpose
from rlhf.core.token_budget import TokenBudget
from rlhf.data.rows import PromptRow
from rlhf.errors import UserError
from rlhf.experiments.statistics import Measurements, diversity
from rlhf.models.build import CausalLM, build_model
from rlhf.models.chat import Renderer
from rlhf.models.hardware import compute_dtype, default_device, reuse_freed_memory
from rlhf.models.head import OldPolicy, token_statistics
from rlhf.models.loading import context_length, load_config, load_tokenizer
from rlhf.models.memory import MAX_DECODE_ROWS, token_budget
from rlhf.models.placement import Placement
from rlhf.recipe.schema import EvalRecipe
from rlhf.rewards.combined import CombinedReward
from rlhf.rewards.functions import RewardFunction
from rlhf.rollouts.collector import run_episodes, token_batch
from rlhf.rollouts.engine import Engine, check_decode_loop
from rlhf.rollouts.episode import Episode, TokenizedPrompt
from rlhf.rollouts.sampler import StopCriteria
from rlhf.rollouts.samples import Sample, repetition
from rlhf.terminal import counting
from rlhf.trainers.datasets import Prompts, reward_renderers


class Generator:
    """A frozen language model to sample from, for sequences of up to `longest` tokens."""

    def __init__(self, name: str, recipe: EvalRecipe, renderer: Renderer, longest: int) -> None:
        reuse_freed_memory()
        config, device, self._settings = load_config(name), default_device(), recipe.generation
        dtype = compute_dtype(recipe.precision, device, config.model_type)
        self.placement = Placement(device, dtype, quantized=recipe.quantization is not None)
        source = CausalLM(name, longest, recipe.generation.temperature, check_decode_loop)
        self.model = build_model(source, self.placement).module
        self._budget = TokenBudget(recipe.token_budget or token_budget(config, self.placement.dtype, device))
        self._stops = StopCriteria(renderer, renderer.stop_ids(self.model.model), recipe.generation.stop)
        self._sampler = Engine(self.model, self._stops, self._budget)

    def run(self, prompts: list[TokenizedPrompt], seed: list[int], first_index: int = 0) -> list[Episode]:
        by_index = dict(enumerate(prompts, start=first_index))
        return run_episodes(self._sampler, self._stops, by_index, self._settings.max_new_tokens, seed)

    @torch.no_grad()
    def kl_from(self, other: "Generator", episodes: list[Episode]) -> list[float]:
        """For each episode, the KL over the whole vocabulary, summed over its actions."""
        tokens, sums, head = token_batch(episodes), torch.zeros(len(episodes)), other.model.head.centred()
        for rows in tokens.split(self._budget.tokens, self.model.backbone, idle=id):
            part, actions = tokens[rows], [len(episodes[row].log_probs) for row in rows.tolist()]
            old, features = OldPolicy(head, other.model(part)[1], "new-old"), self.model(part)[1]
            kl = token_statistics(self.model.head, features, part.actions(features.device), old=old).kl.cpu()
            sums[rows.cpu()] = torch.stack([row.sum() for row in kl.split(actions)])
        return sums.tolist()


def generate(name: str, recipe: EvalRecipe, prompts: list[str]) -> list[Sample]:
    """One completion for each prompt. Models that are given the same recipe use the same random numbers."""
    renderer = Renderer(load_tokenizer(recipe.model), recipe.chat)
    new_tokens = recipe.generation.max_new_tokens
    context = context_length(load_config(name), renderer.tokenizer)
    fitted = [renderer.prompt(prompt, context - new_tokens) for prompt in prompts]
    tokenized = [
        TokenizedPrompt(PromptRow(prompt, "--prompt"), fit.ids[0])
        for prompt, fit in zip(prompts, fitted, strict=True)
        if fit
    ]
    if len(tokenized) < len(prompts):
        raise UserError(f"A prompt and {new_tokens} new tokens do not fit the model's {context} tokens.")
    longest = max(len(prompt.ids) for prompt in tokenized) + new_tokens
    episodes = Generator(name, recipe, renderer, longest).run(tokenized, [recipe.seed])
    return [{"prompt": episode.row.prompt, "completion": episode.text} for episode in episodes]


class Evaluation:
    """Samples and scores a model, and the one that it is compared with, on the same prompts."""

    def __init__(
        self, recipe: EvalRecipe, rows: list[PromptRow], functions: dict[str, dict[int, RewardFunction]]
    ) -> None:
        """`functions` are those among each of the recipe's scorers."""
        self.recipe, renderer = recipe, Renderer(load_tokenizer(recipe.model), recipe.chat)
        if recipe.against and not _share_a_vocabulary(recipe.model, recipe.against, renderer):
            raise UserError(
                f"{recipe.against} has another vocabulary than {recipe.model}, so they cannot be compared."
            )
        self.prompts = Prompts(rows, "evaluation", renderer, recipe, reward_renderers(recipe.scorer_models))
        longest = self.prompts.longest + recipe.generation.max_new_tokens
        self._tuned = Generator(recipe.model, recipe, renderer, longest)
        self._start = Generator(recipe.against, recipe, renderer, longest) if recipe.against else None
        self._scorers = {
            name: CombinedReward(parts, functions[name], self._tuned.placement, recipe.token_budget)
            for name, parts in recipe.scorers.items()
        }

    def measure(self) -> tuple[Measurements | None, Measurements]:
        """The starting model and the tuned one, from the same random numbers."""
        before = self._measure_model(self._start, "the starting model") if self._start else None
        return before, self._measure_model(self._tuned, "the model")

    def _measure_model(self, generator: Generator, name: str) -> Measurements:
        samples, count = self.recipe.samples, len(self.prompts)
        columns, batch_size = defaultdict[str, list[Any]](list), max(MAX_DECODE_ROWS // samples, 1)
        for first in counting(range(0, count, batch_size), f"Batches from {name}"):
            batch = [self.prompts[row] for row in range(count)[first : first + batch_size]]
            for key, values in self._measure_batch(generator, batch, first * samples).items():
                columns[key] += values
        return {key: np.array(values, float).reshape(count, -1) for key, values in columns.items()}

    def _measure_batch(
        self, generator: Generator, batch: list[TokenizedPrompt], first_index: int
    ) -> dict[str, list[Any]]:
        samples = self.recipe.samples
        repeated = [prompt for prompt in batch for _ in range(samples)]
        episodes = generator.run(repeated, [self.recipe.seed, Purpose.COMPARING_MODELS], first_index)
        found: dict[str, list[Any]] = {}
        for name, scorer in self._scorers.items():
            scores = scorer(episodes)
            found[name] = [score.total for score in scores]
            for part in scorer.parts if len(scorer.parts) > 1 else ():
                found[f"{name}/{part}"] = [score.parts[part] for score in scores]
        if self._start and generator is self._tuned:
            found["kl"] = generator.kl_from(self._start, episodes)
        ids = [episode.completion_ids for episode in episodes]
        return found | {
            "length": list(map(len, ids)),
            "finished": [episode.finished for episode in episodes],
            "repetition": list(map(repetition, ids)),
            "diversity": [diversity(ids[start : start + samples]) for start in range(0, len(ids), samples)],
        }


def _share_a_vocabulary(model: str, other: str, renderer: Renderer) -> bool:
    """`renderer` holds `model`'s tokenizer."""
    sizes = {load_config(name).get_text_config().vocab_size for name in (model, other)}
    return len(sizes) == 1 and renderer.tokenizer.get_vocab() == load_tokenizer(other).get_vocab()
