"""`task: policy`: tune a language model against rewards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.core.algorithms import Algorithm, build_leash
from rlhf.core.budget import Budget
from rlhf.core.distributed import gather
from rlhf.core.learner import Learner
from rlhf.core.rollout import Rollout
from rlhf.core.seeds import Purpose
from rlhf.data.order import batch_rows
from rlhf.data.rows import PromptRow
from rlhf.data.splits import Splits
from rlhf.lm.collector import Collector, RenderedPrompt
from rlhf.lm.loading import load_config, load_tokenizer
from rlhf.lm.lora import holds_embeddings
from rlhf.lm.placement import Placement
from rlhf.lm.policy import TokenPolicy
from rlhf.lm.rendering import Renderer
from rlhf.lm.replies import Sampler
from rlhf.lm.sampler import build_sampler
from rlhf.recipe.paths import adapter_base
from rlhf.recipe.schema import PolicyRecipe
from rlhf.reward.functions import RewardFunction
from rlhf.reward.mix import RewardMix
from rlhf.reward.view import RewardView, model_in
from rlhf.tasks.base import Metrics, Part, learner_parts
from rlhf.tasks.language import LanguageTrainer
from rlhf.tasks.memory import Footprint
from rlhf.tasks.policy_parts import PolicyModels, sampling_config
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
        self.recipe, self._functions, self.held_out = recipe, functions, rows.held_out
        self.tokenizer = load_tokenizer(recipe.model)
        renderer = Renderer(self.tokenizer, recipe.chat)
        judges = [RewardView.of(name, load_config(name)) for name in map(model_in, recipe.reward_models)]
        self.train_prompts = Prompts(rows.train, "training", renderer, recipe, judges)
        self.eval_prompts = Prompts(rows.eval, "evaluation", renderer, recipe, judges)
        self._prompts_in_step = recipe.batch_size // recipe.algorithm.group_size
        self.steps = recipe.step_count(len(self.train_prompts), self._prompts_in_step)
        self.leash = build_leash(recipe.reference_kl, self.steps, recipe.algorithm.leash == "loss")

        longest = (
            max(self.train_prompts.longest, self.eval_prompts.longest) + recipe.generation.max_new_tokens
        )
        uses_critic = algorithm.estimator.uses_critic
        footprint = Footprint(recipe, longest, uses_critic)
        placement = self._placement(footprint)
        rewards = RewardMix(recipe.rewards, functions, placement, recipe.token_budget)
        models = PolicyModels(recipe, placement, self.tokenizer, longest, uses_critic)
        self.model, self.weights, self._to_save = models.policy.model, models.weights, models.to_save
        self._adds_embeddings = adapter_base(recipe.model) is not None and holds_embeddings(recipe.model)

        policy = TokenPolicy(
            models.policy, models.critic, Budget(footprint.token_budget, may_shrink=not self.sharded)
        )
        self.stop_ids = renderer.stop_ids(self.model)
        sampler = self._sampler(models, placement, policy.budget)
        self.collector = Collector(
            policy,
            models.reference,
            sampler,
            renderer,
            rewards,
            recipe.generation,
            agrees=models.policy.owns_decode_loop and self.dtype == torch.float32,
            needs_distribution=algorithm.objective.kl_to_old is not None,
        )
        self.learner = Learner(policy, self.weights, algorithm, self.leash, policy.budget)

    def _sampler(self, models: PolicyModels, placement: Placement, budget: Budget) -> Sampler:
        if models.to_sample is None:
            return build_sampler(models.policy, self.stop_ids, budget)
        from rlhf.lm.gathering import GatheringSampler

        return GatheringSampler(models.to_sample, placement, self.stop_ids, budget)

    def _learn(self) -> Metrics:
        step, seed = self.steps_before + self.steps_done, self.recipe.seed
        rows = batch_rows(len(self.train_prompts), self._prompts_in_step, step, seed)
        batch = [
            prompt for row in rows for prompt in [self.train_prompts[row]] * self.recipe.algorithm.group_size
        ]
        rollout, self.samples = self._collect(batch, [seed, Purpose.SAMPLING, step])
        metrics = summarise_samples(self.samples)
        if metrics["dropped"] == 1:
            note(f"Step {self.steps_done + 1} has nothing to learn from: each reply was unscored or masked.")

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

    def parts(self) -> dict[str, Part]:
        return super().parts() | {
            "leash": Part(self.leash, ("reference_kl",)),
            "reward functions": Part(self._functions, None),
            **learner_parts(self.learner),
        }

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        is_new_critic = any(key.startswith("critic") for key in changed)
        return {
            name: cells
            for name, cells in super().tensors().items()
            if not (is_new_critic and "/critic." in name)
        }

    def _finisher(self) -> Callable[[PreTrainedModel], None]:
        config = sampling_config(self.recipe.generation, self.stop_ids, self.tokenizer)
        return lambda model: setattr(model, "generation_config", config)

    def _collect(self, batch: list[RenderedPrompt], seed: list[int]) -> tuple[Rollout, list[dict[str, Any]]]:
        """This process's rollout, and every process's samples."""
        rollout, scored = self.collector.collect(batch, seed)
        return rollout, gather(describe_samples(rollout, scored))
