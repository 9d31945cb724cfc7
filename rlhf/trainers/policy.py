"""`task: policy`: tune a language model against rewards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.core.algorithms import Algorithm, build_kl_penalty
from rlhf.core.learner import Learner
from rlhf.core.rollout import Rollout
from rlhf.core.seeds import Purpose
from rlhf.core.token_budget import TokenBudget
from rlhf.data.cursor import DataCursor
from rlhf.data.rows import PromptRow
from rlhf.data.splits import Splits
from rlhf.models.build import Placement, PolicyModels, token_config
from rlhf.models.memory import MemoryEstimate
from rlhf.models.policy import TokenPolicy
from rlhf.parallel.collectives import gather
from rlhf.recipe.schema import PolicyRecipe
from rlhf.rewards.combined import CombinedReward
from rlhf.rewards.functions import RewardFunction
from rlhf.rollouts.collector import Collector, RenderedPrompt
from rlhf.rollouts.engine import build_sampler
from rlhf.rollouts.sampler import Sampler, StopStrings
from rlhf.rollouts.samples import add_tokens, describe_samples, summarise_samples
from rlhf.terminal import note
from rlhf.trainers.base import Metrics, Part, learner_parts
from rlhf.trainers.callback import EvaluationCallback
from rlhf.trainers.datasets import PromptSets
from rlhf.trainers.language import LanguageTrainer

EVAL_BATCH = 64
PROBE_GROUP = 4
# Samples that are logged token by token.
SHADED_IN_STEP, SHADED_IN_EVALUATION = 2, 6


class PolicyTrainer(LanguageTrainer):
    def __init__(
        self,
        recipe: PolicyRecipe,
        rows: Splits[PromptRow],
        functions: dict[int, RewardFunction],
        judge_functions: dict[int, RewardFunction],
        algorithm: Algorithm,
    ) -> None:
        super().__init__(recipe)
        self.recipe, self._functions, self.held_out = recipe, functions, rows.held_out
        self.prompts = PromptSets(recipe, rows)
        self.steps, renderer, longest = self.prompts.steps, self.prompts.renderer, self.prompts.longest
        self.tokenizer = renderer.tokenizer
        self.cursor = DataCursor(len(self.prompts.train), self.prompts.in_step, recipe.seed)
        self.kl_penalty = build_kl_penalty(recipe.reference_kl, self.steps, recipe.algorithm.leash == "loss")

        uses_critic = algorithm.estimator.uses_critic
        memory_estimate = MemoryEstimate(recipe, longest, uses_critic)
        placement = self._placement(memory_estimate)
        rewards = CombinedReward(recipe.rewards, functions, placement, recipe.token_budget)
        models = PolicyModels(recipe, placement, self.tokenizer, longest, uses_critic)
        self.model, self.optimizer, self._to_save = models.policy.model, models.optimizer, models.to_save

        policy = TokenPolicy(
            models.policy,
            models.critic,
            TokenBudget(memory_estimate.token_budget, may_shrink=not self.sharded),
        )
        self.stop_ids = renderer.stop_ids(self.model)
        stops = StopStrings(renderer, recipe.generation.stop)
        sampler = self._sampler(models, placement, policy.budget, stops)
        self.collector = Collector(
            policy,
            models.reference,
            sampler,
            stops,
            rewards,
            recipe.generation,
            agrees=models.policy.owns_decode_loop and self.dtype == torch.float32,
            needs_distribution=algorithm.objective.kl_to_old is not None,
        )
        self.learner = Learner(policy, self.optimizer, algorithm, self.kl_penalty, policy.budget)
        judge = recipe.evaluation.judge
        self._judge = judge and CombinedReward([judge], judge_functions, placement, recipe.token_budget)
        self.callback: EvaluationCallback = EvaluationCallback(recipe, self.steps, self.optimizer)

    def _sampler(
        self, models: PolicyModels, placement: Placement, budget: TokenBudget, stops: StopStrings
    ) -> Sampler:
        if models.to_sample is None:
            return build_sampler(models.policy, self.stop_ids, budget, stops)
        from rlhf.rollouts.engine import GatheringSampler

        return GatheringSampler(models.to_sample, placement, self.stop_ids, budget, stops)

    def _learn(self) -> Metrics:
        step, seed = self.steps_before + self.steps_done, self.recipe.seed
        batch = self._batch(self.cursor.next_batch(), self.recipe.algorithm.group_size)
        rollout, scored = self.collector.collect(batch, [seed, Purpose.SAMPLING, step])
        learned = self.learner.update(rollout, np.random.default_rng([seed, Purpose.MINIBATCHES, step]))

        samples = describe_samples(rollout, scored)
        add_tokens(samples, rollout, self.prompts.renderer, SHADED_IN_STEP, self.learner.advantages)
        self.samples = gather(samples)
        metrics = summarise_samples(self.samples) | learned
        if metrics["dropped"] == 1:
            note(f"Step {self.steps_done + 1} has nothing to learn from: all completions were left out.")
        if self.kl_penalty is not None:
            metrics["reference_kl_coefficient"] = self.kl_penalty.coefficient
            self.kl_penalty.adapt(metrics["reference_kl"])
        return metrics

    def _batch(self, rows: list[int], group_size: int) -> list[RenderedPrompt]:
        return [prompt for row in rows for prompt in [self.prompts.train[row]] * group_size]

    def probe(self, index: int) -> Rollout:
        """A rollout that training never sees, in groups that any estimator can use."""
        group_size = max(self.recipe.algorithm.group_size, PROBE_GROUP)
        size = max(self.recipe.batch_size // group_size, 1)
        batch = self._batch(self.cursor.rows_at((self.steps + index) * size, size), group_size)
        rollout, _ = self.collector.collect(batch, [self.recipe.seed, Purpose.PROBES, index])
        return self.kl_penalty.penalise(rollout) if self.kl_penalty else rollout

    def evaluate(self) -> Metrics:
        """Each call uses the same random numbers, so a difference between calls is the model's.

        A model that the judge has picked gets new ones, since luck on the old ones helped to pick it.
        """
        self.samples, prompts = [], self.prompts.eval
        purpose = Purpose.CONFIRMING if self.callback.has_picked else Purpose.EVALUATION
        for start in range(0, len(prompts), EVAL_BATCH):
            batch = [prompts[row] for row in range(len(prompts))[start : start + EVAL_BATCH]]
            rollout, scored = self.collector.collect(batch, [self.recipe.seed, purpose, start])
            samples = describe_samples(rollout, scored)
            add_tokens(samples, rollout, self.prompts.renderer, SHADED_IN_EVALUATION - start)
            if self._judge:
                for sample, score in zip(
                    samples, self._judge([completion for completion, _ in scored]), strict=True
                ):
                    sample["judge"] = score.total
            self.samples += gather(samples)
        return summarise_samples(self.samples) | {"rows": len(self.samples), "held_out": self.held_out}

    def findings(self) -> dict[str, Any]:
        return {"kept_step": self.callback.kept_step(self.steps_done), "alarms": self.callback.alarms.raised}

    def parts(self) -> dict[str, Part]:
        parts = super().parts() | learner_parts(self.learner)
        parts |= {"data": Part(self.cursor, ())}
        parts |= {"alarms": Part(self.callback.alarms, None), "best": Part(self.callback.best, None)}
        parts |= {f"reward_function/{index}": Part(own, None) for index, own in self._functions.items()}
        return parts | ({"kl_penalty": Part(self.kl_penalty, ("reference_kl",))} if self.kl_penalty else {})

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        is_new_critic = any(key.startswith("critic") for key in changed)
        return {
            name: cells
            for name, cells in (super().tensors() | self.callback.best.tensors()).items()
            if not (is_new_critic and "/critic." in name)
        }

    def _finisher(self) -> Callable[[PreTrainedModel], None]:
        """`generate` then samples from the distribution that was trained."""
        sampling = self.recipe.generation.model_dump(include={"temperature", "max_new_tokens"})
        config = token_config(self.stop_ids, self.tokenizer, do_sample=True, top_k=0, **sampling)
        return lambda model: setattr(model, "generation_config", config)
