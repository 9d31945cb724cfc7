"""On an MDP small enough to list every batch, the learner's mean gradient is the policy gradient."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlhf.core.kl import KLPenalty
from rlhf.core.policy import Outputs
from tests.core.toys import gradient, make_rollout

# In state 0, action 0 ends the episode, and action 1 leads to state 1 or 2. Any action there ends it.
REWARDS = torch.tensor([[0.5, -0.3], [2.0, -1.0], [0.0, 3.0]])
REACHED = {1: 0.3, 2: 0.7}
EPISODES = [[(0, 0)], *([(0, 1), (state, action)] for state in REACHED for action in (0, 1))]
REFERENCE = torch.tensor([[0.2, 0.8], [0.6, 0.4], [0.5, 0.5]]).log()


class StatePolicy(nn.Module):
    """A rollout's `data` is [batch, time, 2]: states and actions."""

    memoryless, separate_critic = False, None

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([[0.1, 0.6], [-0.5, 0.4], [0.9, -0.2]]))
        self.values = nn.Parameter(torch.tensor([4.0, -2.0, 0.7]))  # Far from right.

    def split(self, rollout, needs):
        return [torch.arange(len(rollout))]

    def mark_old(self):
        pass

    def forward(self, batch, needs):
        states, actions = batch.data.unbind(-1)
        log_p = self.logits.log_softmax(-1)
        outputs = Outputs(log_p[states, actions], self.values[states] if needs.value else None)
        outputs.distribution = log_p[states] if needs.distribution else None
        outputs.kl_to_old = torch.zeros_like(outputs.log_prob) if needs.kl_to_old else None
        return outputs

    def true_values(self, beta=0.0):
        """By the Bellman equation, less β for each nat of KL from the reference."""
        log_p = self.logits.log_softmax(-1)
        gains = REWARDS - beta * (log_p - REFERENCE)
        later = (log_p.exp() * gains).sum(-1)
        after_first = torch.stack([torch.tensor(0.0), sum(p * later[state] for state, p in REACHED.items())])
        return torch.stack([log_p[0].exp() @ (gains[0] + after_first), later[1], later[2]])

    def exact_gradient(self, beta=0.0):
        return torch.autograd.grad(self.true_values(beta)[0], self.logits)[0]

    @torch.no_grad()
    def batch(self, episodes):
        """The rollout of these episodes, and its probability."""
        states, actions = torch.tensor([(episode * 2)[:2] for episode in episodes]).unbind(-1)
        mask = torch.tensor([[True, len(episode) == 2] for episode in episodes])
        log_prob = self.logits.log_softmax(-1)[states, actions]
        chance = torch.tensor([1.0, *REACHED.values()])[states].prod() * log_prob[mask].sum().exp()
        rollout = make_rollout(
            REWARDS[states, actions],
            self.values[states],
            mask,
            data=torch.stack([states, actions], dim=-1),
            prompt_ids=torch.zeros(len(episodes), dtype=torch.long),
            sampler_log_prob=log_prob,
            reference_log_prob=REFERENCE[states, actions],
        )
        return rollout, chance


def mean_ascent(policy, rows, **settings):
    """Over every batch of `rows` episodes, and scaled to one episode."""
    batches = [policy.batch(episodes) for episodes in itertools.product(EPISODES, repeat=rows)]
    assert sum(chance for _, chance in batches) == pytest.approx(1)
    settings |= {"whiten": False, "aggregate": "constant", "minibatches": 1}
    return sum(-2 * chance * gradient(policy, batch, **settings)["logits"] for batch, chance in batches)


UNBIASED = [
    {"name": "reinforce", "baseline": "none"},
    {"name": "reinforce", "baseline": "mean"},
    {"name": "reinforce", "baseline": "learned"},
    {"name": "rloo"},
    {"name": "a2c"},
    {"name": "ppo-clip"},
    {"name": "ppo-penalty"},
]


@pytest.mark.parametrize("settings", UNBIASED, ids=lambda settings: "-".join(settings.values()))
@pytest.mark.parametrize("beta", [0, 0.4])
def test_each_unbiased_estimators_mean_gradient_is_the_policy_gradient(settings, beta):
    policy = StatePolicy()
    found = mean_ascent(policy, 3 if beta else 2, kl_penalty=KLPenalty(beta, None, 1), **settings)
    assert_close(found, policy.exact_gradient(beta))


@pytest.mark.parametrize("gae_lambda", [0, 0.5])
def test_below_lambda_1_gae_is_unbiased_only_with_the_true_values(gae_lambda):
    policy = StatePolicy()
    expected = policy.exact_gradient()
    assert (mean_ascent(policy, 1, name="a2c", gae_lambda=gae_lambda) - expected).abs().max() > 0.05
    policy.values.data = policy.true_values().detach()
    assert_close(mean_ascent(policy, 1, name="a2c", gae_lambda=gae_lambda), expected)


def test_a_kl_penalty_in_the_loss_has_the_gradient_of_the_kl_in_each_visited_state():
    policy = StatePolicy()
    log_p = policy.logits.log_softmax(-1)
    visits = torch.tensor([1, *(log_p[0, 1].exp().item() * chance for chance in REACHED.values())])
    kl = visits @ (log_p.exp() * (log_p - REFERENCE)).sum(-1)
    # Alone in its group, an episode has no advantage, which leaves only the KL penalty.
    found = mean_ascent(policy, 1, name="grpo", kl_penalty=KLPenalty(0.4, None, 1, in_loss=True))
    assert_close(found, torch.autograd.grad(-0.4 * kl, policy.logits)[0])


def test_ppo_with_one_epoch_and_one_minibatch_gives_a2cs_gradient():
    policy = StatePolicy()
    rollout, _ = policy.batch(EPISODES)
    a2c = gradient(policy, rollout, name="a2c", gae_lambda=0.7)
    assert_close(gradient(policy, rollout, name="ppo-clip", epochs=1, minibatches=1, gae_lambda=0.7), a2c)
    assert a2c["logits"].abs().min() > 0.01
