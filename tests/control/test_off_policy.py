"""DDPG, TD3 and SAC, with critics whose values can be worked out by hand."""

import math

import pytest
import torch
from gymnasium.spaces import Box
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import rlhf
from rlhf.control.off_policy import Transitions
from tests.control.envs import recipe, train

SIZE = 20_000


def learner_of(name, critics, **algorithm):
    """A linear policy at 0, and for each (slope, height) of `critics`, Q = slope·a + height."""
    keys = {
        "network": {"hidden": [], "critic_hidden": [], "initial_std": 1},
        "env_args": {"actions": Box(-20, 20, (1,))},
    }
    keys["algorithm"] = {"name": name, "gamma": 0.5} | algorithm
    learner = rlhf.trainer(recipe("Clock", name, **keys)).learner
    for network in (learner.critics, learner.target_critics):
        network.weights[0].data.copy_(torch.tensor([[[0.0], [slope]] for slope, _ in critics]))
        network.biases[0].data.copy_(torch.tensor([[[height]] for _, height in critics]))
    return learner


def batch(not_done=1.0, size=SIZE):
    zeros = torch.zeros(size, 1)
    return Transitions(zeros, zeros, torch.ones(size), zeros, torch.full((size,), not_done))


def random():
    return torch.Generator().manual_seed(0)


def test_a_target_takes_the_lower_target_critic_and_stops_at_a_terminal_state():
    learner = learner_of("td3", [(0, 8), (0, 6)])
    learner.critics.biases[0].data.fill_(99)
    assert learner.targets(batch(), 0, random()).unique().tolist() == [1 + 0.5 * 6]
    assert learner.targets(batch(not_done=0.0), 0, random()).unique().tolist() == [1]


def test_target_noise_is_drawn_for_each_sample_and_scaled_to_the_action_range():
    learner = learner_of("td3", [(2, -2)], twin_critics=False)
    actions = learner.targets(batch(), 0, random())  # 1 + 0.5·(2·a − 2) is a itself.
    sent = learner.policy.config.actions.to_env(actions[:, None].numpy())
    assert sent.std() == pytest.approx(0.2 * 20, rel=0.03) and (sent.min(), sent.max()) == (-10, 10)
    assert not learner_of("ddpg", [(2, -2)]).targets(batch(), 0, random()).any()


def test_sacs_target_holds_the_entropy_of_the_squashed_policy():
    learner = learner_of("sac", [(0, 8), (0, 6)])
    # The entropy of tanh of a standard normal is 0.6698, where the normal's own is 1.4189.
    assert learner.targets(batch(), 2, random()).mean() == pytest.approx(1 + 0.5 * (6 + 2 * 0.6698), abs=0.01)


def test_the_policy_and_the_targets_move_only_after_the_delay_and_the_targets_by_tau():
    learner = learner_of("td3", [(1, 0), (-1, -9)], policy_delay=3, tau=0.25)
    pairs = [(learner.policy, learner.target_policy), (learner.critics, learner.target_critics)]
    starts = [parameters_to_vector(target.parameters()).clone() for _, target in pairs]
    for update in (1, 2, 3):
        learner.update(batch(size=8), 1, 0, random())
        # Adam's first step is its rate, up the first critic's slope.
        assert learner.policy.network.last.bias.item() == pytest.approx(1e-3 * (update == 3), rel=1e-3)
        for (network, target), start in zip(pairs, starts, strict=True):
            expected = start + 0.25 * (update == 3) * (parameters_to_vector(network.parameters()) - start)
            assert_close(parameters_to_vector(target.parameters()), expected, atol=1e-6, rtol=0)


def test_td3_with_its_three_switches_off_is_ddpg():
    off = {"name": "td3", "twin_critics": False, "policy_delay": 1, "target_noise": 0}
    weights = []
    for algorithm in ({"name": "ddpg"}, off):
        trainer = rlhf.trainer(recipe("Aim", "", steps=60, algorithm=algorithm | {"random_steps": 20}))
        train(trainer)
        assert trainer.learner.updates == 40
        weights.append(trainer.policy.state_dict())
    assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [
        ({"mode": "fixed"}, 0.2),
        ({"mode": "annealed", "final": 0.1}, 0.175),
        ({"target_entropy": 0.0}, 0.2 * math.exp(-1e-3)),
        ({"target_entropy": 2.0}, 0.2 * math.exp(1e-3)),
    ],
)
def test_the_temperature_after_one_update_a_quarter_into_the_run(temperature, expected):
    learner = learner_of("sac", [(0, 0), (0, 0)], temperature=temperature)
    learner.update(batch(), 1, 0, random())
    assert learner.update(batch(), 1, 0.25, random())["temperature"] == pytest.approx(expected, rel=1e-5)


def test_with_a_fixed_temperature_sac_finds_the_boltzmann_policy():
    algorithm = {"name": "sac", "random_steps": 400, "temperature": {"mode": "fixed", "initial": 0.32}}
    keys = {"normalise": {"observations": True}, "optimizer": {"lr": 3e-3}, "steps": 1600, "envs": 8}
    trainer = rlhf.trainer(recipe("Aim", "", algorithm=algorithm, **keys))
    train(trainer)
    shown = torch.full((4000, 1), 110.0).numpy()
    actions = trainer.policy.config.actions.to_env(trainer.policy.choose(shown, random())[1])
    # π ∝ exp(−(a − 8)²/α) is a normal with variance α/2.
    assert (actions.mean(), actions.std()) == pytest.approx((8, 0.4), abs=0.08)
