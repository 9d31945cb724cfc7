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
from rlhf.data.order import DataCursor
from rlhf.data.rows import PromptRow
from rlhf.data.splits import Splits
from rlhf.lm.collector import Collector, RenderedPrompt
from rlhf.lm.placement import Placement
from rlhf.lm.policy import TokenPolicy
from rlhf.lm.replies import Sampler
from rlhf.lm.sampler import build_sampler
from rlhf.lm.stops import StopStrings
from rlhf.recipe.schema import PolicyRecipe
from rlhf.reward.functions import RewardFunction
from rlhf.reward.mix import RewardMix
from rlhf.tasks.base import Metrics, Part, learner_parts
from rlhf.tasks.language import LanguageTrainer
from rlhf.tasks.memory import Footprint
from rlhf.tasks.policy_parts import PolicyModels, token_config
from rlhf.tasks.prompts import PromptSets
from rlhf.tasks.samples import add_tokens, describe_samples, summarise_samples
from rlhf.tasks.watch import Watch
from rlhf.terminal import note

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
        self.leash = build_leash(recipe.reference_kl, self.steps, recipe.algorithm.leash == "loss")

        uses_critic = algorithm.estimator.uses_critic
        footprint = Footprint(recipe, longest, uses_critic)
        placement = self._placement(footprint)
        rewards = RewardMix(recipe.rewards, functions, placement, recipe.token_budget)
        models = PolicyModels(recipe, placement, self.tokenizer, longest, uses_critic)
        self.model, self.weights, self._to_save = models.policy.model, models.weights, models.to_save

        policy = TokenPolicy(
            models.policy, models.critic, Budget(footprint.token_budget, may_shrink=not self.sharded)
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
        self.learner = Learner(policy, self.weights, algorithm, self.leash, policy.budget)
        judge = recipe.evaluation.judge
        self._judge = judge and RewardMix([judge], judge_functions, placement, recipe.token_budget)
        self.watch: Watch = Watch(recipe, self.steps, self.weights)

    def _sampler(
        self, models: PolicyModels, placement: Placement, budget: Budget, stops: StopStrings
    ) -> Sampler:
        if models.to_sample is None:
            return build_sampler(models.policy, self.stop_ids, budget, stops)
        from rlhf.lm.gathering import GatheringSampler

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
            note(f"Step {self.steps_done + 1} has nothing to learn from: each reply was unscored or masked.")
        if self.leash is not None:
            metrics["reference_kl_coefficient"] = self.leash.coefficient
            self.leash.adapt(metrics["reference_kl"])
        return metrics

    def _batch(self, rows: list[int], group_size: int) -> list[RenderedPrompt]:
        return [prompt for row in rows for prompt in [self.prompts.train[row]] * group_size]

    def probe(self, index: int) -> Rollout:
        """A rollout that training never sees, in groups that any estimator can use."""
        group_size = max(self.recipe.algorithm.group_size, PROBE_GROUP)
        size = max(self.recipe.batch_size // group_size, 1)
        batch = self._batch(self.cursor.rows_at((self.steps + index) * size, size), group_size)
        rollout, _ = self.collector.collect(batch, [self.recipe.seed, Purpose.PROBES, index])
        return self.leash.charge(rollout) if self.leash else rollout

    def evaluate(self) -> Metrics:
        """Each call uses the same random numbers, so a difference between calls is the model's.

        A model that the judge has picked gets new ones, since luck on the old ones helped to pick it.
        """
        self.samples, prompts = [], self.prompts.eval
        purpose = Purpose.CONFIRMING if self.watch.has_picked else Purpose.EVALUATION
        for start in range(0, len(prompts), EVAL_BATCH):
            batch = [prompts[row] for row in range(len(prompts))[start : start + EVAL_BATCH]]
            rollout, scored = self.collector.collect(batch, [self.recipe.seed, purpose, start])
            samples = describe_samples(rollout, scored)
            add_tokens(samples, rollout, self.prompts.renderer, SHADED_IN_EVALUATION - start)
            if self._judge:
                for sample, score in zip(samples, self._judge([reply for reply, _ in scored]), strict=True):
                    sample["judge"] = score.total
            self.samples += gather(samples)
        return summarise_samples(self.samples) | {"rows": len(self.samples), "held_out": self.held_out}

    def findings(self) -> dict[str, Any]:
        return {"kept_step": self.watch.kept_step(self.steps_done), "alarms": self.watch.alarms.raised}

    def parts(self) -> dict[str, Part]:
        parts = super().parts() | learner_parts(self.learner)
        parts |= {"data": Part(self.cursor, ())}
        parts |= {"alarms": Part(self.watch.alarms, None), "best": Part(self.watch.best, None)}
        parts |= {f"reward_function/{index}": Part(own, None) for index, own in self._functions.items()}
        return parts | ({"kl_penalty": Part(self.leash, ("reference_kl",))} if self.leash else {})

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        is_new_critic = any(key.startswith("critic") for key in changed)
        return {
            name: cells
            for name, cells in (super().tensors() | self.watch.best.tensors()).items()
            if not (is_new_critic and "/critic." in name)
        }

    def _finisher(self) -> Callable[[PreTrainedModel], None]:
        """`generate` then samples from the distribution that was trained."""
        sampling = self.recipe.generation.model_dump(include={"temperature", "max_new_tokens"})
        config = token_config(self.stop_ids, self.tokenizer, do_sample=True, top_k=0, **sampling)
        return lambda model: setattr(model, "generation_config", config)
