"""`task: policy`: tune a language model against rewards. `training_step` is one step of PPO or its kin."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.core.algorithms import Algorithm, build_kl_penalty
from rlhf.core.learner import Learner
from rlhf.core.optimizer import BestWeights
from rlhf.core.rollout import Rollout
from rlhf.core.seeds import Purpose
from rlhf.data.rows import PromptRow
from rlhf.data.splits import Splits
from rlhf.models.build import BuiltModel, CausalLM, build_model, critic_from_policy
from rlhf.models.language_model import LanguageModel
from rlhf.models.memory import MemoryEstimate
from rlhf.models.placement import Placement
from rlhf.models.policy import Critic, TokenPolicy
from rlhf.parallel.collectives import gather
from rlhf.recipe.schema import PolicyRecipe
from rlhf.rewards.combined import CombinedReward
from rlhf.rewards.functions import RewardFunction
from rlhf.rewards.model import critic_from_reward
from rlhf.rollouts.collector import Collector
from rlhf.rollouts.engine import Engine, check_decode_loop
from rlhf.rollouts.episode import Episode, TokenizedPrompt
from rlhf.rollouts.sampler import Sampler, StopCriteria
from rlhf.rollouts.samples import add_tokens, describe_samples, summarise_samples
from rlhf.terminal import note
from rlhf.trainers.base import Metrics, Part, learner_parts
from rlhf.trainers.callback import EvaluationCallback
from rlhf.trainers.datasets import PromptDataset
from rlhf.trainers.language import LanguageTrainer, generation_config

EVAL_BATCH = 64
PROBE_GROUP = 4
# How many samples are logged token by token.
DETAILED_IN_STEP, DETAILED_IN_EVALUATION = 2, 6


class PolicyTrainer(LanguageTrainer):
    """Joins a sampler, rewards and the core's learner."""

    best: BestWeights
    callback: EvaluationCallback

    def __init__(
        self,
        recipe: PolicyRecipe,
        rows: Splits[PromptRow],
        functions: dict[int, RewardFunction],
        judge_functions: dict[int, RewardFunction],
        algorithm: Algorithm,
    ) -> None:
        """`functions` are the rewards that are Python functions, by their index in the recipe."""
        super().__init__(recipe)
        self.recipe, self._functions, self.held_out = recipe, functions, rows.held_out
        self.prompts, self.overlap = PromptDataset(recipe, rows), rows.overlap
        self.cursor, self.steps, renderer = self.prompts.cursor, self.prompts.steps, self.prompts.renderer
        self.tokenizer = renderer.tokenizer
        self.kl_penalty = build_kl_penalty(recipe.reference_kl, self.steps, recipe.algorithm.leash == "loss")

        uses_critic = algorithm.estimator.uses_critic
        placement = self._plan_memory(MemoryEstimate(recipe, self.prompts.longest, uses_critic))
        self._reward = CombinedReward(recipe.rewards, functions, placement, recipe.token_budget)
        self._set_model(built := self._build_models(placement, uses_critic))
        self.policy = TokenPolicy(built.module, built.critic, self.budget)
        self.learner = Learner(self.policy, self.optimizer, algorithm, self.kl_penalty, self.budget)

        self.stops = StopCriteria(renderer, renderer.stop_ids(self.model), recipe.generation.stop)
        self.sampler: Sampler = Engine(built.module, self.stops, self.budget, built.gather)
        self.collector = Collector(
            self.policy,
            built.reference,
            self.sampler,
            self.stops,
            self._reward,
            recipe.generation,
            sampler_matches_learner=built.module.owns_decode_loop and self.dtype == torch.float32,
            needs_distribution=algorithm.objective.kl_to_old is not None,
        )

        judge = recipe.evaluation.judge
        self._judge = None
        if judge is not None:
            self._judge = CombinedReward([judge], judge_functions, placement, recipe.token_budget)
        self.best = BestWeights(self.optimizer)
        self.callback = EvaluationCallback(recipe, self.steps, self.best)
        self._validation_rows, self._eval_rows = self.callback.split(self.prompts.eval)
        self.has_validation_split = bool(self._validation_rows)

    def training_step(self) -> Metrics:
        step, seed = self.steps_before + self.steps_done, self.recipe.seed
        self._show_progress_to_rewards()
        prompts = self._in_groups(self.cursor.next_batch(), self.recipe.algorithm.group_size)

        episodes = self.collector.run(prompts, [seed, Purpose.SAMPLING, step])
        self.collector.score(episodes)
        rollout = self.collector.annotate(episodes)  # Adds values and the reference's log-probabilities.
        metrics = self.learner.update(rollout, np.random.default_rng([seed, Purpose.MINIBATCHES, step]))
        self.sampler.update_weights(self.policy.model, version=step + 1)

        metrics = self._record(rollout, episodes) | metrics
        if self.kl_penalty is not None:
            metrics["reference_kl_coefficient"] = self.kl_penalty.coefficient
            self.kl_penalty.adapt(metrics["reference_kl"])
        return metrics

    def evaluate(self) -> Metrics:
        """Each call uses the same random numbers, so a difference between calls is the model's."""
        if self.best.is_restored and not self.has_validation_split:
            # Luck on the usual random numbers helped to pick this model.
            return self._measure(self._eval_rows, Purpose.CONFIRMING) | {"picked_the_model": True}
        return self._measure(self._eval_rows, Purpose.EVALUATION)

    def validate(self) -> Metrics:
        return self._measure(self._validation_rows or self._eval_rows, Purpose.EVALUATION)

    def probe(self, index: int) -> Rollout:
        """A rollout that training never sees, in groups that any estimator can use."""
        group_size = max(self.recipe.algorithm.group_size, PROBE_GROUP)
        size = max(self.recipe.batch_size // group_size, 1)
        batch = self._in_groups(self.prompts.cursor.rows_at((self.steps + index) * size, size), group_size)
        rollout, _ = self.collector.collect(batch, [self.recipe.seed, Purpose.PROBES, index])
        return self.kl_penalty.penalise(rollout) if self.kl_penalty else rollout

    def findings(self) -> dict[str, Any]:
        return {"kept_step": self.best.kept_step(self.steps_done), "alarms": self.callback.alarms.raised}

    def parts(self) -> dict[str, Part]:
        parts = super().parts() | learner_parts(self.learner) | {"alarms": Part(self.callback.alarms, None)}
        parts |= {f"reward_function/{index}": Part(own, None) for index, own in self._functions.items()}
        return parts | ({"kl_penalty": Part(self.kl_penalty, ("reference_kl",))} if self.kl_penalty else {})

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        is_new_critic = any(key.startswith("critic") for key in changed)
        tensors = super().tensors()
        return {name: tensors[name] for name in tensors if not (is_new_critic and "/critic." in name)}

    def after_loading(self) -> None:
        super().after_loading()
        self.sampler.update_weights(self.policy.model, version=self.steps_before + self.steps_done)

    def _measure(self, rows: list[int], purpose: Purpose) -> Metrics:
        """Samples once from each of these held-out prompts."""
        self.samples = []
        self._show_progress_to_rewards()
        for start in range(0, len(rows), EVAL_BATCH):
            batch = [self.prompts.eval[row] for row in rows[start : start + EVAL_BATCH]]
            rollout, episodes = self.collector.collect(batch, [self.recipe.seed, purpose, start])
            samples = describe_samples(rollout, episodes)
            add_tokens(samples, rollout, self.prompts.renderer, DETAILED_IN_EVALUATION - start)
            if self._judge:
                for sample, score in zip(samples, self._judge(episodes), strict=True):
                    sample["judge"] = score.total
            self.samples += gather(samples)
        if self._judge and all(sample["judge"] is None for sample in self.samples):
            note("The judge scored none of the completions, so it has no figure and picks no model.")
        tested = {"rows": len(rows), "held_out": self.held_out, "overlap": min(self.overlap, len(rows))}
        return summarise_samples(self.samples) | tested

    def _build_models(self, placement: Placement, uses_critic: bool) -> BuiltModel[LanguageModel]:
        recipe = self.recipe

        def critic(policy: LanguageModel) -> Critic:
            if recipe.critic_init == "reward":
                return critic_from_reward(recipe, self.tokenizer, placement)
            return critic_from_policy(policy, placement, recipe)

        source = CausalLM(
            recipe.model, self.prompts.longest, recipe.generation.temperature, check_decode_loop
        )
        has_reference = self.kl_penalty is not None
        return build_model(source, placement, recipe, has_reference, critic if uses_critic else None)

    def _show_progress_to_rewards(self) -> None:
        for reward in filter(None, [self._reward, self._judge]):
            reward.set_progress(self.steps_done, self.steps)

    def _in_groups(self, rows: list[int], group_size: int) -> list[TokenizedPrompt]:
        return [prompt for row in rows for prompt in [self.prompts.train[row]] * group_size]

    def _record(self, rollout: Rollout, episodes: list[Episode]) -> Metrics:
        """Keeps the step's samples, and returns their metrics."""
        samples = describe_samples(rollout, episodes)
        add_tokens(samples, rollout, self.prompts.renderer, DETAILED_IN_STEP, self.learner.advantages)
        self.samples = gather(samples)
        metrics = summarise_samples(self.samples)
        if metrics["dropped"] == 1:
            note(f"Step {self.steps_done + 1} has nothing to learn from: all completions were left out.")
        return metrics

    def _config_setter(self) -> Callable[[PreTrainedModel], None]:
        """`generate` then samples from the distribution that was trained."""
        sampling = self.recipe.generation.model_dump(include={"temperature", "max_new_tokens"})
        config = generation_config(list(self.stops.ids), self.tokenizer, do_sample=True, top_k=0, **sampling)
        return lambda model: setattr(model, "generation_config", config)
