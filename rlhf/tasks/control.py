"""`task: control`: what the on-policy and the replay trainers share."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rlhf.control.environments import Choose, Environments, Experience
from rlhf.control.episode_state import EpisodesInProgress
from rlhf.control.heads import choose_head
from rlhf.control.making import DEFAULT_TIME_LIMIT, make_envs, time_limit
from rlhf.control.normalisers import RewardNormaliser
from rlhf.control.policy import ControlPolicy, PolicyConfig
from rlhf.core.distributed import process_index
from rlhf.core.seeds import Purpose
from rlhf.core.state import State
from rlhf.recipe.control import ControlRecipe
from rlhf.tasks.base import Metrics, Part, Trainer
from rlhf.terminal import note


class ControlTrainer(Trainer):
    """`steps` and `steps_done` count environment steps, and one call of `step` takes many."""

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

    def _randomness(self) -> tuple[np.random.Generator, torch.Generator]:
        random = np.random.default_rng(self._stream(Purpose.SAMPLING))
        return random, torch.Generator().manual_seed(int(random.integers(2**63)))

    def evaluate(self) -> Metrics:
        """Each call plays from the same starts, which training never uses, with the deterministic action."""
        with closing(make_envs(self.spec, self.recipe, self.recipe.eval_episodes, True)) as vector:
            envs = Environments(vector, one_episode=True)
            envs.reset([self.recipe.seed, Purpose.EVALUATION])
            with _using_threads(self.threads):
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


@contextmanager
def _using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
