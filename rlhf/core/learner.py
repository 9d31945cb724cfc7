"""The on-policy update: advantages, then epochs of minibatches."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlhf.core.algorithms import Algorithm
from rlhf.core.kl import KLPenalty
from rlhf.core.objectives import Terms, probability_ratio, value_loss
from rlhf.core.optimizer import Optimizer
from rlhf.core.policy import Needs, Outputs, Policy
from rlhf.core.rollout import Rollout
from rlhf.core.statistics import explained_variance, mean, mean_metrics, variance, weighted, whiten
from rlhf.core.token_budget import TokenBudget
from rlhf.parallel.collectives import all_reduce_sum, gather


class Learner:
    """Updates a policy from rollouts, by any on-policy algorithm. It alone sums and divides losses."""

    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        algorithm: Algorithm,
        kl_penalty: KLPenalty | None = None,
        budget: TokenBudget | None = None,
    ) -> None:
        """`budget` is the one that the policy splits by, if it has one."""
        self.policy, self.optimizer, self.kl_penalty = policy, optimizer, kl_penalty
        self._retrying = (budget or TokenBudget(0)).retrying
        self.estimator, self.objective = algorithm.estimator, algorithm.objective
        self.settings = algorithm.settings
        self.advantages: Tensor | None = None
        """[batch, time] Those of the last rollout."""
        self.needs = Needs(
            value=self.estimator.uses_critic and policy.separate_critic is None,
            entropy=self.settings.entropy_bonus > 0,
            kl_to_old=self.objective.kl_to_old,
        )

    def update(self, rollout: Rollout, random: np.random.Generator) -> dict[str, float]:
        """Learn from one rollout. `random` shuffles the minibatches, and must be alike on all processes."""
        rollout = self._with_estimate(rollout)
        self.advantages = rollout.advantages
        if self.policy.memoryless:
            rollout = rollout.by_action(loss_shares(rollout, self.settings.aggregate))
        assert rollout.advantages is not None
        # This factor on the learning rate is 1, except for PPO-Penalty.
        self.optimizer.damping = self.objective.damping(variance(rollout.advantages, rollout.action_weights))

        self._prepare_old_policy(rollout)

        updates = [self._gradient_step(rollout, rows) for rows in self._minibatches(rollout, random)]
        metrics = mean_metrics(updates) | {"updates": len(updates)}
        if self.settings.epochs * self.settings.minibatches == 1:
            # These are measured before an update, so with only one they could not vary.
            metrics = {name: metrics[name] for name in metrics if name not in ("approx_kl", "clip_fraction")}
        if rollout.values is not None and rollout.returns is not None:
            explained = explained_variance(rollout.values, rollout.returns, rollout.action_weights)
            metrics["explained_variance"] = explained
        if self.needs.kl_to_old and updates:
            metrics |= self.objective.adapt(self._kl_to_old(rollout))
        return metrics

    @torch.no_grad()
    def _with_estimate(self, rollout: Rollout) -> Rollout:
        """A copy with advantages and returns, which are 0 wherever they do not count."""
        if self.kl_penalty and not self.kl_penalty.in_loss:
            rollout = self.kl_penalty.penalise(rollout)
        advantages, returns = self.estimator(rollout)
        counts = rollout.action_weights > 0
        if self.settings.whiten:
            advantages = whiten(advantages, rollout.action_weights)
        returns = None if returns is None else weighted(returns, counts)
        return replace(rollout, advantages=weighted(advantages, counts), returns=returns)

    def _prepare_old_policy(self, rollout: Rollout) -> None:
        """The ratio needs `rollout.log_prob`, which is log π_old. It has one of three sources.

        The collector sets it if the sampler's arithmetic is the learner's. Otherwise, with one minibatch, the
        first epoch's own forward pass gives it. With several, it takes a pass of its own here.
        """
        if self.needs.kl_to_old:
            self.policy.mark_old()
            if rollout.distribution is None:  # The exact KL needs it, and one pass gives both.
                rollout.log_prob = None
        else:
            rollout.distribution = None  # It is large, and each micro-batch would copy it.
        if rollout.log_prob is None and self.settings.minibatches > 1:
            self._retrying(lambda: self._keep_as_old(rollout))

    def _minibatches(self, rollout: Rollout, random: np.random.Generator) -> Iterator[Tensor]:
        """This process's rows of each minibatch. The shuffle is global, so sharding does not change it."""
        size = int(all_reduce_sum(torch.ones_like(rollout.indices)))
        for _ in range(self.settings.epochs):
            assignment = torch.as_tensor(random.permutation(size) % self.settings.minibatches).to(
                rollout.indices
            )
            assigned = torch.where(rollout.weights > 0, assignment[rollout.indices], -1)
            for minibatch in range(self.settings.minibatches):
                if all_reduce_sum(members := assigned == minibatch) > 0:
                    yield members.nonzero()[:, 0]

    def _gradient_step(self, rollout: Rollout, rows: Tensor) -> dict[str, float]:
        at_old_policy = rollout.log_prob is None
        minibatch = rollout[rows]
        weights = loss_shares(minibatch, self.settings.aggregate)

        def backward() -> dict[str, Tensor]:
            self.optimizer.clear_gradients()
            sums: dict[str, Tensor] = {}

            def accumulate(terms: Terms, part: Tensor) -> None:
                self.optimizer.backward(weighted(terms["loss"], weights[part]).sum())
                for name, term in terms.items():
                    sums[name] = sums.get(name, 0.0) + weighted(term.detach(), weights[part]).sum()

            for part in self.policy.split(minibatch, self.needs):
                batch = minibatch[part]
                if at_old_policy:
                    outputs = self._forward_as_old(batch, self.needs, rollout, rows[part])
                else:
                    outputs = self.policy(batch, self.needs)
                accumulate(self._terms(outputs, batch), part)
                if self.policy.separate_critic:
                    accumulate(self._value_terms(self.policy.separate_critic(batch), batch), part)
            return sums

        sums, grad_norm = self.optimizer.update(lambda: self._retrying(backward))
        amounts = torch.stack(list(sums.values())).tolist() if sums else []
        metrics: dict[str, float] = defaultdict(float)
        for name, amount in gather(list(zip(sums, amounts, strict=True))):
            metrics[name] += amount
        if grad_norm is None:
            return {"skipped_updates": 1.0}
        return metrics | {"grad_norm": grad_norm, "skipped_updates": 0.0}

    def _terms(self, outputs: Outputs, batch: Rollout) -> Terms:
        """The `loss` of each action, and its parts. All are [batch, time]."""
        assert batch.advantages is not None
        terms, ratio = self.objective(outputs, batch, batch.advantages), probability_ratio(outputs, batch)
        loss = terms["policy_loss"]
        if outputs.value is not None:
            critic = self._value_terms(outputs.value, batch)
            terms["value_loss"], loss = critic["value_loss"], loss + critic["loss"]
        if outputs.entropy is not None:
            loss = loss - self.settings.entropy_bonus * outputs.entropy
        if self.kl_penalty and self.kl_penalty.in_loss:
            loss = loss + self.kl_penalty.loss(outputs.log_prob, ratio, batch)
        ratio = ratio.detach()
        return terms | {"loss": loss, "approx_kl": ratio - 1 - ratio.log()}

    def _value_terms(self, value: Tensor, batch: Rollout) -> Terms:
        error = value_loss(value, batch, self.settings.value_clip)
        return {"value_loss": error, "loss": self.settings.value_weight * error}

    @torch.no_grad()
    def _keep_as_old(self, rollout: Rollout) -> None:
        needs = Needs(kl_to_old=self.needs.kl_to_old)
        for rows in self.policy.split(rollout, needs):
            self._forward_as_old(rollout[rows], needs, rollout, rows)

    def _forward_as_old(self, batch: Rollout, needs: Needs, whole: Rollout, rows: Tensor) -> Outputs:
        """A forward pass before any update. `batch` is `whole[rows]`, and both keep it as the old policy."""
        wants_kl = needs.kl_to_old is not None
        outputs = self.policy(batch, replace(needs, kl_to_old=None, distribution=wants_kl))
        batch.log_prob = outputs.log_prob.detach()
        whole.log_prob = _with_rows(whole.log_prob, len(whole), rows, outputs.log_prob)
        if outputs.distribution is not None:
            whole.distribution = _with_rows(whole.distribution, len(whole), rows, outputs.distribution)
            outputs.kl_to_old = torch.zeros_like(outputs.log_prob)  # Its gradient here is 0 too.
        return outputs

    @torch.no_grad()
    def _kl_to_old(self, rollout: Rollout) -> float:
        """The mean KL between the updated policy and the one that collected the rollout."""
        kept = rollout[rollout.weights.nonzero()[:, 0]]
        kl, needs = torch.zeros_like(kept.rewards), Needs(kl_to_old=self.needs.kl_to_old)

        def measure() -> None:
            for rows in self.policy.split(kept, needs):
                outputs = self.policy(kept[rows], needs)
                assert outputs.kl_to_old is not None
                kl[rows] = outputs.kl_to_old

        self._retrying(measure)
        return float(mean(kl, kept.action_weights))


def loss_shares(minibatch: Rollout, aggregate: str) -> Tensor:
    """[batch, time] Each action's weight in the loss. Counts are global, so no split changes the gradient."""
    weights = minibatch.action_weights
    if aggregate == "tokens":
        return weights / all_reduce_sum(weights)
    if aggregate == "sequences":
        weights = weights / minibatch.action_mask.sum(dim=1, keepdim=True).clamp(min=1)
        return weights / all_reduce_sum(minibatch.weights)
    return weights / (all_reduce_sum(minibatch.weights) * weights.shape[1])


def _with_rows(column: Tensor | None, size: int, rows: Tensor, values: Tensor) -> Tensor:
    """`column` [size, …], or zeros if it is None, with `values` [rows, …] written at `rows`."""
    column = values.new_zeros(size, *values.shape[1:]) if column is None else column
    column[rows] = values.detach()
    return column
