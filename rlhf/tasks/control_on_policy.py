"""REINFORCE, A2C and PPO on an environment, through the learner that tunes language models."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rlhf.control.actor_critic import ActorCritic
from rlhf.control.environments import Environments
from rlhf.control.making import make_envs
from rlhf.core.algorithms import Algorithm
from rlhf.core.distributed import own_share, process_count
from rlhf.core.learner import Learner
from rlhf.core.rollout import Rollout
from rlhf.core.seeds import Purpose
from rlhf.core.statistics import mean
from rlhf.core.weights import Weights
from rlhf.errors import UserError
from rlhf.recipe.control import OnPolicyRecipe
from rlhf.tasks.base import Metrics, Part, learner_parts
from rlhf.tasks.control import ControlTrainer

PROBE_EPISODES = 8


class OnPolicyTrainer(ControlTrainer):
    def __init__(self, recipe: OnPolicyRecipe, spec: EnvSpec, algorithm: Algorithm) -> None:
        critic = recipe.algorithm.critic if algorithm.estimator.uses_critic else None
        # Only a critic can stand in for the rest of an episode.
        super().__init__(recipe, spec, whole_episodes=algorithm.estimator.whole_episodes or critic is None)
        if recipe.envs < process_count():
            raise UserError(f"envs is {recipe.envs}, too few for {process_count()} processes.")
        self.model = ActorCritic(self.policy, recipe.network, critic)
        groups = [(dict(self.policy.named_parameters("policy")), recipe.optimizer.lr)]
        if self.model.critic is not None:
            groups.append(
                (dict(self.model.critic.named_parameters("critic")), recipe.optimizer.critic_peak_lr)
            )
        self.learner = Learner(self.model, Weights(groups, recipe.optimizer), algorithm)

    def _learn(self, rate: float) -> Metrics:
        random, sampling = self._randomness()
        steps = self.recipe.algorithm.rollout_steps
        experience = self._play(lambda observations, _: self.policy.choose(observations, sampling), steps)
        rollout = self.model.rollout(experience)
        if process_count() > 1:
            rollout = rollout[torch.tensor(own_share(len(rollout)))]
        rollout.rewards = self.reward_normaliser(rollout.rewards)
        # Only now, so that the rollout holds observations as the policy saw them.
        self.policy.normaliser.observe(experience.observations[experience.acted])
        self.learner.weights.rate = rate
        entropy = -float(mean(rollout.sampler_log_prob, rollout.action_weights))
        return {"entropy": entropy} | self.learner.update(rollout, random)

    def probe(self, index: int) -> Rollout:
        """A rollout of whole episodes that training never sees."""
        stream = [self.recipe.seed, Purpose.PROBES, index]
        sampling = torch.Generator().manual_seed(int(np.random.default_rng(stream).integers(2**63)))
        with closing(make_envs(self.spec, self.recipe, PROBE_EPISODES, True)) as vector:
            envs = Environments(vector, one_episode=True)
            envs.reset(stream)
            experience = envs.play(lambda observations, _: self.policy.choose(observations, sampling), None)
        rollout = self.model.rollout(experience)
        return replace(rollout, rewards=self.reward_normaliser(rollout.rewards))

    def parts(self) -> dict[str, Part]:
        made_by = (
            "network",
            "algorithm.name",
            "algorithm.critic",
            "algorithm.advantage",
            "algorithm.baseline",
        )
        return (
            super().parts() | learner_parts(self.learner) | {"optimizer": Part(self.learner.weights, made_by)}
        )
