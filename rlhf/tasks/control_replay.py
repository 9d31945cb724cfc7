"""DDPG, TD3, SAC and compatible DPG: act, remember, and learn from what is remembered."""

from functools import partial

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rlhf.control.compatible import CompatibleLearner
from rlhf.control.exploration import ActionNoise
from rlhf.control.networks import MLP, Critics
from rlhf.control.off_policy import OffPolicyLearner
from rlhf.control.replay import ReplayBuffer, Transitions
from rlhf.core.state import State
from rlhf.core.statistics import mean_metrics
from rlhf.recipe.control import CompatibleRecipe, OffPolicyRecipe
from rlhf.tasks.base import Metrics, Part
from rlhf.tasks.control import ControlTrainer
from rlhf.terminal import note

STEPS_IN_A_LINE = 250


class ReplayTrainer(ControlTrainer):
    learner: OffPolicyLearner | CompatibleLearner

    def __init__(self, recipe: OffPolicyRecipe | CompatibleRecipe, spec: EnvSpec) -> None:
        super().__init__(recipe, spec, std_from_state=recipe.algorithm.stochastic)
        if recipe.steps <= recipe.algorithm.random_steps:
            note(f"This run makes no update: algorithm.random_steps is {recipe.algorithm.random_steps:,}.")
        self.settings, network = recipe.algorithm, recipe.network
        observation, action = self.envs.observation_size, self.envs.actions.size
        self.buffer = ReplayBuffer(min(self.settings.buffer_size, recipe.steps), observation, action)
        self.noise = ActionNoise(self.settings.exploration, recipe.envs, action)
        self.in_progress.parts["noise"] = self.noise
        self._updates_due = 0.0
        if isinstance(recipe, OffPolicyRecipe):
            sizes = [observation + action, *network.critic_widths]
            critics = Critics(2 if recipe.algorithm.twin_critics else 1, sizes, recipe.activation)
            self.learner = OffPolicyLearner(self.policy, critics, recipe.algorithm, recipe.optimizer)
        else:
            value = MLP([observation, *network.critic_widths, 1], recipe.activation, output_gain=0)
            self.learner = CompatibleLearner(self.policy, value, recipe.algorithm, recipe.optimizer)

    def _learn(self, rate: float) -> Metrics:
        random, sampling = self._randomness()
        until = self.steps_done + STEPS_IN_A_LINE
        until = min(until, self.steps) if self.steps_done < self.steps else until
        updates = []
        while (before := self.steps_done) < until:
            experience = self._play(partial(self._explore, random, sampling), self.settings.rollout_steps)
            self.buffer.add(experience)
            self.policy.normaliser.observe(experience.observations[experience.acted])
            after_warm_up = max(self.steps_done - max(before, self._warm_up), 0)
            due, self._updates_due = divmod(
                self._updates_due + after_warm_up * self.settings.updates_per_step, 1
            )
            progress = min(self.steps_done / self.steps, 1)
            updates += [
                self.learner.update(self._batch(sampling), rate, progress, sampling) for _ in range(int(due))
            ]
        return mean_metrics(updates) | {"updates": len(updates)}

    def state_dict(self) -> State:
        return super().state_dict() | {"updates_due": self._updates_due}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._updates_due = state["updates_due"]

    def parts(self) -> dict[str, Part]:
        made_by = ("network", "algorithm.name", "algorithm.twin_critics", "algorithm.temperature")
        return super().parts() | {
            "learner": Part(self.learner, made_by),
            "replay_buffer": Part(self.buffer, ("env",)),
        }

    @property
    def _warm_up(self) -> int:
        return self.settings.random_steps - self.steps_before

    def _explore(
        self,
        random: np.random.Generator,
        sampling: torch.Generator,
        observations: np.ndarray,
        acting: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The unscaled actions [envs, size], twice: they are also the draws that the buffer keeps."""
        if self.steps_done < self._warm_up:
            actions = random.uniform(-1, 1, (len(acting), self.envs.actions.size))
            return actions, actions
        actions = self.policy.choose(observations, sampling)[1]
        if not self.settings.stochastic:
            actions = actions + self.noise(acting, random)
        if self.policy.config.head == "tanh":
            actions = actions.clip(-1, 1)
        return actions, actions

    def _batch(self, random: torch.Generator) -> Transitions:
        """The buffer holds raw values, since the normalisers keep moving."""
        before, actions, rewards, after, goes_on = self.buffer.sample(self.settings.batch_size, random)
        normalise = self.policy.normaliser
        return Transitions(
            normalise(before), actions, self.reward_normaliser(rewards), normalise(after), goes_on
        )
