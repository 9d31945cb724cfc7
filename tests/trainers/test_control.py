"""Control runs, as a user starts them."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import kl_divergence
from torch.testing import assert_close

import rlhf
from recipes.envs import regulator
from tests.control.envs import recipe, train


@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo-clip", "ppo-penalty"])
def test_each_on_policy_algorithm_learns_cartpole(name):
    trainer = rlhf.trainer(f"cartpole-{name}")
    best = trainer.evaluate()["return"]
    assert best < 100
    while best < 475 and trainer.steps_done < trainer.steps:
        for _ in range(5):
            trainer.step()
        best = max(best, trainer.evaluate()["return"])
    assert best >= 475


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ppo-clip", {"steps": 12_000, "optimizer.lr": 1e-2}),
        ("ppo-penalty", {"steps": 12_000, "optimizer.lr": 1e-2, "network.head": "squashed-gaussian"}),
        ("a2c", {"steps": 20_000, "optimizer.lr": 1e-2, "algorithm.rollout_steps": 8}),
        ("ddpg", {"steps": 1600, "envs": 8}),
        ("td3", {"steps": 1600, "envs": 8}),
        ("compatible-dpg", {"steps": 4000, "envs": 8, "optimizer.lr": 0.02}),
    ],
)
def test_the_saved_policy_takes_the_best_action_in_the_environments_own_units(name, changes, tmp_path):
    run = rlhf.train(recipe("Aim", name, normalise={"observations": True}), changes, output=tmp_path / "run")
    policy = rlhf.ControlPolicy.load(run.model)
    assert policy.act([[90], [110]]).shape == (2, 1, 1)
    assert [policy.act([seen])[0, 0] for seen in (90, 110)] == pytest.approx([4, 8], abs=0.3)
    assert run.summary["eval"]["before"]["return"] < -2 and run.summary["eval"]["after"]["return"] > -0.09


def test_discrete_spaces_that_do_not_start_at_0():
    trainer = rlhf.trainer(recipe("Match", "reinforce", steps=1000))
    train(trainer)
    assert trainer.policy.act(np.eye(3)).tolist() == [5, 6, 7] and trainer.evaluate()["return"] == 1


def test_evaluation_is_what_the_saved_policy_scores_in_plain_gymnasium(tmp_path):
    run = rlhf.train("pendulum-ppo-clip", steps=4000, eval_episodes=3, output=tmp_path / "run")
    policy, env, returns = rlhf.ControlPolicy.load(run.path), gym.make("Pendulum-v1"), np.zeros(3)
    first_seed = int(np.random.SeedSequence([0, rlhf.core.seeds.Purpose.EVALUATION]).generate_state(1)[0])
    for episode in range(3):
        observation, _ = env.reset(seed=first_seed + episode)
        for _ in range(200):
            observation, reward, *_ = env.step(policy.act(observation))
            returns[episode] += reward
    assert run.summary["eval"]["after"]["return"] == pytest.approx(returns.mean(), rel=1e-4)
    assert run.summary["steps"] == run.metrics[-1]["step"] == 4000


@pytest.mark.parametrize("name", ["cartpole-reinforce", "pendulum-ppo-clip", "pendulum-sac"])
def test_the_saved_recipe_repeats_a_run_whatever_else_the_process_did(name, tmp_path):
    first = rlhf.train(name, steps=1050, eval_episodes=2, output=tmp_path / "first")
    trainer = rlhf.trainer(first.path / "recipe.yaml")
    while trainer.steps_done < trainer.steps:
        torch.rand(1), trainer.evaluate(), trainer.step()
    assert_close(trainer.policy.state_dict(), load_file(first.model / "model.safetensors"), atol=0, rtol=0)
    with pytest.raises(rlhf.UserError, match="differs in seed"):
        rlhf.train(first.path / "recipe.yaml", seed=1, threads=2)


def test_before_any_update_the_ratio_is_1_and_ppo_with_one_update_is_a2c():
    shared = {"rollout_steps": 16, "critic": "shared", "entropy_bonus": 0.01, "whiten": False}
    weights = []
    for algorithm in ({"name": "a2c"}, {"name": "ppo-clip", "epochs": 1, "minibatches": 1} | shared):
        trainer = rlhf.trainer(
            {"task": "control", "env": "Pendulum-v1", "steps": 2000, "algorithm": algorithm}
        )
        found, terms = [], trainer.learner._terms
        trainer.learner._terms = lambda *given, found=found, terms=terms: (
            found.append(terms(*given)) or found[-1]
        )
        train(trainer)
        assert max(float(each["approx_kl"].mean()) for each in found) < 1e-9
        weights.append(trainer.model.state_dict())
    assert_close(*weights)


@pytest.mark.parametrize("direction", ["new-old", "old-new"])
def test_d_is_the_kl_between_the_two_gaussians_in_the_direction_asked_for(direction):
    algorithm = {"name": "ppo-penalty", "trust_region": {"direction": direction, "coefficient": 1e-4}}
    keys = {"algorithm": algorithm, "optimizer": {"lr": 0.1}, "max_episode_steps": 1}
    trainer = rlhf.trainer(recipe("Clock", "", **keys))

    def normal():
        mean, log_std = trainer.policy(torch.zeros(1)).detach()
        return torch.distributions.Normal(mean, log_std.exp())

    trainer.learner.estimator = lambda rollout: (-rollout.data[..., 1].square(), rollout.rewards)
    old, d, new = normal(), trainer.step()["trust_region_kl"], normal()
    kl = {"new-old": kl_divergence(new, old).item(), "old-new": kl_divergence(old, new).item()}
    assert d == pytest.approx(kl[direction], rel=1e-3) and kl["old-new"] > 1.2 * kl["new-old"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"algorithm.name": "td3"},
            "td3 cannot take .* discrete actions. Use one of reinforce, .*ppo-penalty.$",
        ),
        ({"network.head": "gaussian"}, "ppo-clip on discrete actions takes categorical"),
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env": "CartPole"}, "needs its version, as in CartPole-v1"),
        ({"env": "nowhere.py:Mine-v0"}, "There is no file .*nowhere.py for the environment Mine-v0"),
        ({"env_args.gravity": 1}, "unexpected keyword argument 'gravity'"),
        ({"env": "Clock-v0", "env_args.actions": gym.spaces.MultiBinary(2)}, "Discrete or a Box of floats"),
        (
            {"env": "Clock-v0", "env_args.actions": gym.spaces.Box(0, np.inf), "algorithm.name": "sac"},
            "unbounded actions. Use one of .*compatible-dpg",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(changes, message):
    with pytest.raises(rlhf.UserError, match=message):
        rlhf.trainer("cartpole-ppo-clip", changes)


@pytest.fixture
def own_env(tmp_path):
    """A trainer on a copy of the shipped environment, with one piece of its text replaced."""

    def trainer(old="", new="", **keys):
        (tmp_path / "mine.py").write_text(
            Path(regulator.__file__).read_text("utf-8").replace(old, new), "utf-8"
        )
        return rlhf.trainer({"task": "control", "env": f"{tmp_path}/mine.py:Regulator-v0"} | keys)

    return trainer


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_an_edited_environment_is_read_again_and_a_loose_reward_or_info_does_no_harm(own_env):
    before = own_env().evaluate()["return"]
    edited = own_env("-cost, False, False, {}", "np.array([-2 * cost]), False, False, {'a': cost > 9 or 'b'}")
    assert edited.evaluate()["return"] == pytest.approx(2 * before)
    assert own_env(env_args={"max_episode_steps": 4}).evaluate()["length"] == 4


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("False, False, {}", "False, {}", "expected 5, got 4.*terminated, truncated, info"),
        ("return self.state, {}", "return self.state", r"reset must return \(observation, info\)"),
        ("(2,)", "(3,)", r"shape \(2,\).* must fit observation_space"),
        ("cost = ", "cost = 1 / 0 + ", r"ZeroDivisionError.*mine.py, line"),
    ],
)
def test_a_fault_in_an_own_environment_is_named(own_env, old, new, message):
    with pytest.raises(rlhf.UserError, match=message):
        own_env(old, new).step()


def test_a_folder_without_a_control_policy_is_named(base_model):
    with pytest.raises(rlhf.UserError, match="holds no control policy"):
        rlhf.ControlPolicy.load(base_model)


def test_a_control_run_imports_neither_transformers_nor_the_compiler(tmp_path):
    code = "import rlhf, sys; rlhf.train('cartpole-a2c', steps=99); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "100 fresh episodes" in done.stdout
    assert not {"transformers", "accelerate", "torch._dynamo"} & set(done.stdout.split())
