"""`task: policy`: tune a language model against rewards."""

from pathlib import Path
from typing import Any

import numpy as np

from rlhf.core.algorithms import Algorithm, build_leash
from rlhf.core.distributed import gather
from rlhf.core.learner import Learner
from rlhf.core.rollout import Rollout
from rlhf.core.seeds import Purpose
from rlhf.core.weights import Weights
from rlhf.data.order import batch_rows
from rlhf.data.rows import PromptRow
from rlhf.data.splits import Splits
from rlhf.lm.collector import Collector, RenderedPrompt
from rlhf.lm.loading import cast_parameters, freeze_lower_layers, load_tokenizer
from rlhf.lm.policy import TokenPolicy
from rlhf.lm.rendering import Renderer
from rlhf.lm.sampler import build_sampler
from rlhf.lm.sizes import token_budget
from rlhf.recipe.schema import PolicyRecipe
from rlhf.reward.functions import RewardFunction
from rlhf.reward.mix import RewardMix
from rlhf.tasks.base import Metrics
from rlhf.tasks.language import LanguageTrainer
from rlhf.tasks.policy_parts import (
    build_critic,
    load_language_model,
    parameter_groups,
    sampling_config,
)
from rlhf.tasks.prompts import Prompts
from rlhf.tasks.samples import describe_samples, summarise_samples
from rlhf.terminal import note

EVAL_BATCH = 64


class PolicyTrainer(LanguageTrainer):
    def __init__(
        self,
        recipe: PolicyRecipe,
        rows: Splits[PromptRow],
        functions: dict[int, RewardFunction],
        algorithm: Algorithm,
    ) -> None:
        super().__init__(recipe)
        self.recipe = recipe
        self.tokenizer = load_tokenizer(recipe.model)
        renderer = Renderer(self.tokenizer, recipe.chat)
        rewards = RewardMix(recipe.rewards, functions, recipe.precision, self.device)
        self.train_prompts = Prompts(rows.train, "training", renderer, recipe, rewards.models)
        self.eval_prompts = Prompts(rows.eval, "evaluation", renderer, recipe, rewards.models)
        self.held_out = rows.held_out
        self._prompts_in_step = recipe.batch_size // recipe.algorithm.group_size
        self.steps = recipe.step_count(len(self.train_prompts), self._prompts_in_step)
        self.leash = build_leash(recipe.reference_kl, self.steps, recipe.algorithm.leash == "loss")

        longest_prompt = max(self.train_prompts.longest, self.eval_prompts.longest)
        longest = longest_prompt + recipe.generation.max_new_tokens
        language_model = load_language_model(recipe.model, recipe.generation, longest, self.device)
        self.model = language_model.model
        reference = None
        if self.leash is not None:
            reference = language_model.frozen_copy()
            cast_parameters(reference, self.dtype)
        critic = (
            build_critic(recipe, language_model, self.tokenizer) if algorithm.estimator.uses_critic else None
        )
        freeze_lower_layers(self.model, recipe.freeze)
        self.weights = Weights(parameter_groups(recipe, language_model, critic), recipe.optimizer, self.dtype)

        policy = TokenPolicy(language_model, critic, recipe.token_budget or token_budget(self.model))
        self.stop_ids = renderer.stop_ids(self.model)
        sampler = build_sampler(language_model, self.stop_ids, policy.token_budget)
        self.collector = Collector(policy, reference, sampler, renderer, rewards, recipe.generation)
        self.learner = Learner(policy, self.weights, algorithm, self.leash)

    def _learn(self) -> Metrics:
        step, seed = self.steps_done, self.recipe.seed
        rows = batch_rows(len(self.train_prompts), self._prompts_in_step, step, seed)
        batch = [
            prompt for row in rows for prompt in [self.train_prompts[row]] * self.recipe.algorithm.group_size
        ]
        rollout, self.samples = self._collect(batch, [seed, Purpose.SAMPLING, step])
        metrics = summarise_samples(self.samples)
        if metrics["dropped"] == 1:
            note(f"Step {step + 1} has nothing to learn from: each reply was unscored or masked.")

        metrics |= self.learner.update(rollout, np.random.default_rng([seed, Purpose.MINIBATCHES, step]))
        if self.leash is not None:
            metrics["reference_kl_coefficient"] = self.leash.coefficient
            self.leash.adapt(metrics["reference_kl"])
        return metrics

    def evaluate(self) -> Metrics:
        """Each call uses the same random numbers, so a difference between calls is the model's."""
        self.samples = []
        for start in range(0, len(self.eval_prompts), EVAL_BATCH):
            batch = [
                self.eval_prompts[row] for row in range(len(self.eval_prompts))[start : start + EVAL_BATCH]
            ]
            self.samples += self._collect(batch, [self.recipe.seed, Purpose.EVALUATION, start])[1]
        return summarise_samples(self.samples) | {"rows": len(self.samples), "held_out": self.held_out}

    def _write_model(self, folder: Path) -> None:
        self.model.generation_config = sampling_config(self.recipe.generation, self.stop_ids, self.tokenizer)
        super()._write_model(folder)

    def _collect(self, batch: list[RenderedPrompt], seed: list[int]) -> tuple[Rollout, list[dict[str, Any]]]:
        """This process's rollout, and every process's samples."""
        rollout, scored = self.collector.collect(batch, seed)
        return rollout, gather(describe_samples(rollout, scored))
