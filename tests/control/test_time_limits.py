"""What counts as a transition, and what follows the last one."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rlhf
from rlhf.core.advantages import GAE
from tests.control.envs import Clock, recipe, train


def play(trainer, steps):
    return trainer.envs.play(lambda observations, _: trainer.policy.choose(observations, None), steps)


@pytest.mark.parametrize(("terminal_at", "after_the_end"), [(None, 30), (3, 0)])
def test_only_a_time_limit_or_the_rollouts_edge_bootstraps_and_from_the_true_last_state(
    terminal_at, after_the_end
):
    keys = {"envs": 1, "env_args": {"terminal_at": terminal_at}, "network": {"critic_hidden": []}}
    trainer = rlhf.trainer(recipe("Clock", "ppo-clip", **keys))
    trainer.model.critic.last.weight.data.fill_(10)  # V = 10 × the time
    rollout = trainer.model.rollout(play(trainer, 6))
    assert rollout.action_mask.tolist() == [[True, True, True, False, True, True]]
    assert rollout.values[rollout.action_mask].tolist() == [0, 10, 20, 0, 10]
    expected = [3 + after_the_end, 2 + after_the_end, 1 + after_the_end, 0, 2 + 20, 1 + 20]
    assert GAE(1, 1)(rollout).returns.tolist() == [expected]


@pytest.mark.parametrize(("terminal_at", "not_done"), [(None, 1), (3, 0)])
def test_the_buffer_holds_no_reset_step_and_no_time_limit_as_an_end(terminal_at, not_done):
    trainer = rlhf.trainer(recipe("Clock", "td3", envs=2, env_args={"terminal_at": terminal_at}))
    trainer.buffer.add(play(trainer, 8))
    batch = trainer.buffer.sample(200, torch.Generator().manual_seed(0))
    seen = zip(
        batch.observations[:, 0], batch.next_observations[:, 0], batch.rewards, batch.not_done, strict=True
    )
    assert {tuple(map(float, row)) for row in seen} == {(0, 1, 1, 1), (1, 2, 1, 1), (2, 3, 1, not_done)}
    assert len(trainer.buffer) == 12


def test_a_full_buffer_keeps_the_newest_transitions():
    trainer = rlhf.trainer(recipe("Clock", "td3", max_episode_steps=99), {"algorithm.buffer_size": 4})
    for steps, newest in [(3, {0, 1, 2}), (3, {2, 3, 4, 5}), (9, {11, 12, 13, 14})]:
        trainer.buffer.add(play(trainer, steps))
        assert (
            set(trainer.buffer.sample(99, torch.Generator().manual_seed(0)).observations[:, 0].tolist())
            == newest
        )


@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo-clip", "td3"])
def test_steps_and_episodes_are_the_environments_own(name):
    trainer = rlhf.trainer(recipe("Clock", name, envs=4, steps=300))
    Clock.stepped = 0
    lines = train(trainer)
    assert lines[-1]["step"] == Clock.stepped == 300 and lines[-1]["episodes"] == 100
    assert {(line["return"], line["length"]) for line in lines} <= {(3, 3), (None, None)}


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1"])
def test_without_a_critic_each_row_is_one_whole_episode(env):
    algorithm = {"name": "reinforce", "baseline": "mean"}
    trainer = rlhf.trainer({"task": "control", "env": env, "envs": 6, "algorithm": algorithm})
    random = torch.Generator().manual_seed(0)
    experience = trainer.envs.play(lambda observations, _: trainer.policy.choose(observations, random), None)
    rollout, lengths = trainer.model.rollout(experience), experience.acted.sum(axis=1)
    assert rollout.values is None and not rollout.bootstrap.any() and len(set(lengths)) > 1
    assert experience.terminated.nonzero()[1].tolist() == (lengths - 1).tolist()
    assert sorted(lengths) == [episode.length for episode in trainer.envs.take_episodes()]


def test_the_critic_learns_the_value_of_going_on_for_ever_through_a_time_limit():
    keys = {"envs": 8, "steps": 6000, "network": {"critic_hidden": []}, "optimizer": {"critic_lr": 0.05}}
    trainer = rlhf.trainer(recipe("Clock", "ppo-clip", **keys), {"algorithm.gamma": 0.5})
    train(trainer)
    assert_close(
        trainer.model.critic(torch.tensor([[0.0], [2.0]])), torch.full((2, 1), 2.0), atol=0.05, rtol=0
    )


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_reward_that_is_not_finite_stops_the_run():
    with pytest.raises(rlhf.UserError, match="NaN or infinite"):
        rlhf.trainer(recipe("Clock", "a2c", env_args={"reward": np.nan})).step()
