"""REINFORCE, A2C and PPO on an environment, through the learner that tunes language models."""

from gymnasium.envs.registration import EnvSpec

from rlhf.control.actor_critic import ActorCritic
from rlhf.core.algorithms import Algorithm
from rlhf.core.learner import Learner
from rlhf.core.statistics import mean
from rlhf.core.weights import Weights
from rlhf.recipe.control import OnPolicyRecipe
from rlhf.tasks.base import Metrics
from rlhf.tasks.control import ControlTrainer


class OnPolicyTrainer(ControlTrainer):
    def __init__(self, recipe: OnPolicyRecipe, spec: EnvSpec, algorithm: Algorithm) -> None:
        critic = recipe.algorithm.critic if algorithm.estimator.uses_critic else None
        # Only a critic can stand in for the rest of an episode.
        super().__init__(recipe, spec, whole_episodes=algorithm.estimator.whole_episodes or critic is None)
        self.model = ActorCritic(self.policy, recipe.network, critic)
        groups = [(self.policy.parameters(), recipe.optimizer.lr)]
        if self.model.critic is not None:
            groups.append((self.model.critic.parameters(), recipe.optimizer.critic_peak_lr))
        self.learner = Learner(self.model, Weights(groups, recipe.optimizer), algorithm)

    def _learn(self, rate: float) -> Metrics:
        random, sampling = self._randomness()
        steps = self.recipe.algorithm.rollout_steps
        experience = self._play(lambda observations, _: self.policy.choose(observations, sampling), steps)
        rollout = self.model.rollout(experience)
        rollout.rewards = self.reward_normaliser(rollout.rewards)
        # Only now, so that the rollout holds observations as the policy saw them.
        self.policy.normaliser.observe(experience.observations[experience.acted])
        self.learner.weights.rate = rate
        entropy = -float(mean(rollout.sampler_log_prob, rollout.action_weights))
        return {"entropy": entropy} | self.learner.update(rollout, random)
