"""`task: control`: on-policy algorithms on the core's learner, and off-policy ones on a replay buffer."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rlhf.control.actions import choose_head
from rlhf.control.compatible import CompatibleLearner
from rlhf.control.environments import (
    DEFAULT_TIME_LIMIT,
    Choose,
    Environments,
    EpisodesInProgress,
    Experience,
    fresh_episodes,
    make_envs,
    time_limit,
)
from rlhf.control.networks import MLP, Critics, RewardNormaliser
from rlhf.control.off_policy import ActionNoise, OffPolicyLearner, ReplayBuffer, Transitions
from rlhf.control.policy import ActorCritic, ControlPolicy, PolicyConfig
from rlhf.core.algorithms import Algorithm
from rlhf.core.learner import Learner
from rlhf.core.optimizer import Optimizer
from rlhf.core.rollout import Rollout
from rlhf.core.seeds import Purpose
from rlhf.core.state import State
from rlhf.core.statistics import mean, mean_metrics
from rlhf.errors import UserError
from rlhf.parallel.collectives import own_shard, process_count, process_index
from rlhf.recipe.control import CompatibleRecipe, ControlRecipe, OffPolicyRecipe, OnPolicyRecipe
from rlhf.terminal import note
from rlhf.trainers.base import Metrics, Part, Trainer, learner_parts

PROBE_EPISODES = 8
STEPS_PER_LOG_LINE = 250


class ControlTrainer(Trainer):
    """What control trainers share. `steps` counts environment steps, and one `step()` takes many."""

    def __init__(
        self, recipe: ControlRecipe, spec: EnvSpec, whole_episodes: bool = False, std_from_state: bool = False
    ) -> None:
        super().__init__(recipe.optimizer, recipe.seed)
        self.recipe, self.spec, self.steps, self.threads = recipe, spec, recipe.steps, recipe.threads
        self.episodes_done = 0
        if time_limit(spec, recipe) is None:
            note(f"{spec.id} has no time limit, so max_episode_steps is {DEFAULT_TIME_LIMIT:,}.")
        self.envs = Environments(make_envs(spec, recipe, recipe.envs, whole_episodes), whole_episodes)
        self.envs.reset([recipe.seed, Purpose.ENVIRONMENTS])
        network, name = recipe.network, recipe.algorithm.name
        config = PolicyConfig(
            observation_size=self.envs.observation_size,
            actions=self.envs.actions,
            hidden=network.hidden,
            activation=recipe.activation,
            head=choose_head(network.head, name, self.envs.actions),
            normalises=recipe.normalises("observations"),
            std_from_state=std_from_state,
        )
        self.policy = ControlPolicy(config, network.initial_std)
        self.reward_normaliser = RewardNormaliser(
            recipe.envs, recipe.algorithm.gamma, recipe.normalises("rewards")
        )
        self.in_progress = EpisodesInProgress(spec, self.envs, self.reward_normaliser)

    def _advance(self, rate: float) -> Metrics:
        with _using_threads(self.threads):
            metrics = self._learn(rate)
        episodes = self.envs.take_episodes()
        self.episodes_done += len(episodes)
        total_reward, length = map(fmean, zip(*episodes, strict=True)) if episodes else (None, None)
        return {"return": total_reward, "length": length, "episodes": self.episodes_done} | metrics

    @abstractmethod
    def _learn(self, rate: float) -> Metrics: ...

    def _play(self, choose: Choose, steps: int) -> Experience:
        """That many steps of each copy, and fewer at the run's end, or else one whole episode of each."""
        if self.envs.one_episode:
            self.envs.reset(self._stream(Purpose.ENVIRONMENTS))
        elif self.steps_done < self.steps:
            steps = min(steps, -(-(self.steps - self.steps_done) // self.envs.count))
        experience = self.envs.play(choose, None if self.envs.one_episode else steps)
        self.steps_done += int(experience.acted.sum())
        self.reward_normaliser.observe(experience.rewards, experience.acted, experience.ended)
        return experience

    def _stream(self, purpose: Purpose) -> list[int]:
        return [self.recipe.seed, purpose, self.steps_before + self.steps_done]

    def evaluate(self) -> Metrics:
        """Each call plays from the same starts, which training never uses, with the deterministic action."""
        count, seed = self.recipe.eval_episodes, [self.recipe.seed, Purpose.EVALUATION]
        with fresh_episodes(self.spec, self.recipe, count, seed) as envs, _using_threads(self.threads):
            for _ in envs.steps(lambda observations, _: self.policy.choose(observations, None)):
                pass
        returns, lengths = np.array(envs.take_episodes()).T
        self.eval_returns = returns
        figures = {"return": returns.mean(), "return_std": returns.std(), "length": lengths.mean()}
        return {name: float(value) for name, value in figures.items()} | {"episodes": len(returns)}

    def state_dict(self) -> State:
        return super().state_dict() | {"episodes_done": self.episodes_done}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.episodes_done = state["episodes_done"]

    def parts(self) -> dict[str, Part]:
        return super().parts() | {
            "policy": Part(self.policy, ()),
            "observation_moments": Part(self.policy.normaliser.moments, ()),
            "episodes": Part(self.in_progress, None),
            "reward_moments": Part(self.reward_normaliser.moments, ("env", "algorithm.gamma")),
        }

    def after_loading(self) -> None:
        if not self.in_progress.were_restored:
            self.envs.reset(self._stream(Purpose.ENVIRONMENTS))

    def _save(self, folder: Path) -> None:
        if process_index() == 0:
            self.policy.save(folder)


def _generators(seed: list[int]) -> tuple[np.random.Generator, torch.Generator]:
    random = np.random.default_rng(seed)
    return random, torch.Generator().manual_seed(int(random.integers(2**63)))


@contextmanager
def _using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class OnPolicyTrainer(ControlTrainer):
    """REINFORCE, A2C and both PPOs, on the learner that also tunes language models."""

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
        self.learner = Learner(self.model, Optimizer(groups, recipe.optimizer), algorithm)

    def _learn(self, rate: float) -> Metrics:
        random, sampling = _generators(self._stream(Purpose.SAMPLING))
        steps = self.recipe.algorithm.rollout_steps
        experience = self._play(lambda observations, _: self.policy.choose(observations, sampling), steps)
        rollout = self.model.rollout(experience)
        if process_count() > 1:
            rollout = rollout[torch.tensor(own_shard(len(rollout)))]
        rollout.rewards = self.reward_normaliser(rollout.rewards)
        # Only now, so that the rollout holds observations as the policy saw them.
        self.policy.normaliser.observe(experience.observations[experience.acted])
        self.learner.optimizer.rate = rate
        entropy = -float(mean(rollout.sampler_log_prob, rollout.action_weights))
        return {"entropy": entropy} | self.learner.update(rollout, random)

    def probe(self, index: int) -> Rollout:
        """A rollout of whole episodes that training never sees."""
        stream = [self.recipe.seed, Purpose.PROBES, index]
        _, sampling = _generators(stream)
        with fresh_episodes(self.spec, self.recipe, PROBE_EPISODES, stream) as envs:
            experience = envs.play(lambda observations, _: self.policy.choose(observations, sampling), None)
        rollout = self.model.rollout(experience)
        return replace(rollout, rewards=self.reward_normaliser(rollout.rewards))

    def parts(self) -> dict[str, Part]:
        depends_on = (
            "network",
            "algorithm.name",
            "algorithm.critic",
            "algorithm.advantage",
            "algorithm.baseline",
        )
        return (
            super().parts()
            | learner_parts(self.learner)
            | {"optimizer": Part(self.learner.optimizer, depends_on)}
        )


class ReplayTrainer(ControlTrainer):
    """DDPG, TD3, SAC and compatible DPG, which learn from a replay buffer."""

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
        random, sampling = _generators(self._stream(Purpose.SAMPLING))
        until = self.steps_done + STEPS_PER_LOG_LINE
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
        depends_on = ("network", "algorithm.name", "algorithm.twin_critics", "algorithm.temperature")
        return super().parts() | {
            "learner": Part(self.learner, depends_on),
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
        """The unscaled actions [envs, size], twice: they are also the samples that the buffer keeps."""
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
        before, actions, rewards, after, not_done = self.buffer.sample(self.settings.batch_size, random)
        normalise = self.policy.normaliser
        return Transitions(
            normalise(before), actions, self.reward_normaliser(rewards), normalise(after), not_done
        )
