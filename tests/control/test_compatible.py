"""Compatible DPG on a linear-quadratic regulator, against its Lyapunov and Riccati equations."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rlhf
from recipes.envs.regulator import Regulator
from rlhf.control.compatible import CompatibleLearner, Jacobian
from rlhf.control.off_policy import Transitions
from tests.control.envs import train

A, B = (torch.tensor(matrix).float() for matrix in (Regulator.A, Regulator.B))
GAMMA = 0.9


def cost_matrix(gain):
    """P, where V(s) = −sᵀPs under a = gain·s."""
    closed, p = A + B @ gain, torch.zeros(2, 2)
    for _ in range(200):
        p = torch.eye(2) + gain.T @ gain + GAMMA * closed.T @ p @ closed
    return p


def optimal_gain():
    gain = torch.zeros(1, 2)
    for _ in range(10):
        p = cost_matrix(gain)
        gain = -torch.linalg.solve(torch.eye(1) + GAMMA * B.T @ p @ B, GAMMA * B.T @ p @ A)
    return gain


class Quadratic(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, states):
        return super().forward((states[:, :, None] * states[:, None]).flatten(1))


def test_the_compatible_critic_gives_the_true_gradient_and_w_is_the_natural_one():
    gain = torch.tensor([[0.1, -0.2]], requires_grad=True)
    # From standard normal starts, the discounted visits have this covariance, and J = −trace P.
    (expected,) = torch.autograd.grad(-cost_matrix(gain).trace(), gain)
    closed = A + B @ gain.detach()
    visits = sum(GAMMA**t * closed.matrix_power(t) @ closed.matrix_power(t).T for t in range(200))

    trainer = rlhf.trainer(
        "regulator-compatible-dpg", {"optimizer.lr": 0, "optimizer.critic_lr": 0.1, "algorithm.w_rate": 0.02}
    )
    trainer.policy.network.last.weight.data.copy_(gain)
    learner = CompatibleLearner(trainer.policy, Quadratic(), trainer.settings, trainer.recipe.optimizer)
    for update in range(600):
        states = torch.randn(2048, 2) @ torch.linalg.cholesky(visits).T
        actions = states @ gain.detach().T + 0.5 * torch.randn(2048, 1)
        rewards = -states.square().sum(1) - actions.square().sum(1)
        batch = Transitions(states, actions, rewards, states @ A.T + actions @ B.T, torch.ones(2048))
        learner.update(batch, 1 - update / 600, 0, None)

    mu = trainer.policy(torch.randn(100_000, 2) @ torch.linalg.cholesky(visits).T)
    jacobian = Jacobian(mu, learner.theta)
    found, _ = jacobian.vjp(jacobian.jvp(learner.w))
    assert_close(found, expected, rtol=0.03, atol=0)
    assert_close(learner.w[0].data, expected @ visits.inverse(), rtol=0.03, atol=0)


@pytest.mark.parametrize("actor_step", ["plain", "natural"])
def test_both_steps_reach_the_optimal_gain(actor_step):
    trainer = rlhf.trainer("regulator-compatible-dpg", {"algorithm.actor_step": actor_step})
    train(trainer)
    at_zero, *at_units = trainer.policy.act(np.array([[0, 0], [1, 0], [0, 1]]))[:, 0]
    assert at_units - at_zero == pytest.approx(optimal_gain()[0].numpy(), abs=0.04) and abs(at_zero) < 0.1
