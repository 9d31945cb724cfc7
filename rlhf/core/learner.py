"""The on-policy update: advantages, then epochs of minibatches."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlhf.core.advantages import Estimate
from rlhf.core.algorithms import ESTIMATORS, OBJECTIVES
from rlhf.core.distributed import gather, total
from rlhf.core.objectives import Terms, probability_ratio, value_loss
from rlhf.core.policy import Needs, Outputs, Policy
from rlhf.core.rollout import Rollout
from rlhf.core.settings import AlgorithmSettings
from rlhf.core.statistics import explained_variance, mean, weighted, whiten
from rlhf.core.weights import Weights


class Learner:
    def __init__(self, policy: Policy, weights: Weights, settings: AlgorithmSettings) -> None:
        self.policy = policy
        self.weights = weights
        self.settings = settings
        self.estimator = ESTIMATORS[settings.advantage](settings)
        self.objective = OBJECTIVES[settings.objective](settings)
        self.needs = Needs(value=True, entropy=settings.entropy_bonus > 0, kl_to_old=self.objective.kl_to_old)

    def update(self, rollout: Rollout, random: np.random.Generator) -> dict[str, float]:
        """Learn from one rollout. `random` deals the minibatches, and must be alike on all processes."""
        rollout = replace(rollout)  # The old policy is written into this copy.
        advantages, returns = self.estimator(rollout)
        if self.settings.whiten:
            advantages = whiten(advantages, rollout.action_weights)
        estimate = Estimate(advantages, returns)

        if self.needs.kl_to_old:
            self.policy.mark_old()
        # With one minibatch, the first epoch's own forward pass is the old policy's.
        at_old_policy = rollout.log_prob is None
        if at_old_policy and self.settings.minibatches > 1:
            with torch.no_grad():
                for rows in self.policy.split(rollout):
                    self._forward_as_old(rollout, rows, Needs(kl_to_old=self.needs.kl_to_old))
            at_old_policy = False

        logged: dict[str, list[float]] = defaultdict(list)
        for rows in self._minibatches(rollout, random):
            for name, value in self._gradient_step(rollout, estimate, rows, at_old_policy).items():
                logged[name].append(value)
            at_old_policy = False

        metrics = {name: fmean(values) for name, values in logged.items()}
        metrics["explained_variance"] = explained_variance(rollout.values, returns, rollout.action_weights)
        if self.needs.kl_to_old and logged:
            metrics |= self.objective.adapt(self._kl_to_old(rollout))
        return metrics

    def _minibatches(self, rollout: Rollout, random: np.random.Generator) -> Iterator[Tensor]:
        """This process's rows of each minibatch. The deal is global, so it ignores how rows are shared."""
        size = int(total(torch.ones_like(rollout.places)))
        for _ in range(self.settings.epochs):
            deal = rollout.places.new_tensor(random.permutation(size) % self.settings.minibatches)
            for minibatch in range(self.settings.minibatches):
                members = (deal[rollout.places] == minibatch) & (rollout.weights > 0)
                if total(members) > 0:
                    yield members.nonzero()[:, 0]

    def _gradient_step(
        self, rollout: Rollout, estimate: Estimate, rows: Tensor, at_old_policy: bool
    ) -> dict[str, float]:
        minibatch = rollout[rows]
        shares = loss_shares(minibatch, self.settings.aggregate)
        sums: dict[str, Tensor | float] = defaultdict(float)
        for part in self.policy.split(minibatch):
            own = rows[part]
            if at_old_policy:
                outputs = self._forward_as_old(rollout, own, self.needs)
            else:
                outputs = self.policy(rollout[own], self.needs)
            terms = self._terms(outputs, rollout[own], estimate.advantages[own], estimate.returns[own])
            weighted(terms["loss"], shares[part]).sum().backward()
            for name, term in terms.items():
                sums[name] += weighted(term.detach(), shares[part]).sum()

        metrics: dict[str, float] = defaultdict(float)
        for name, share in gather([(name, float(value)) for name, value in sums.items()]):
            metrics[name] += share
        grad_norm = self.weights.step()
        if grad_norm is None:
            return {"skipped_updates": 1.0}
        return metrics | {"grad_norm": grad_norm, "skipped_updates": 0.0}

    def _terms(self, outputs: Outputs, batch: Rollout, advantages: Tensor, returns: Tensor) -> Terms:
        """The `loss` of each action, and its parts. All are [batch, time]."""
        assert outputs.value is not None
        old_value = torch.where(batch.action_mask, batch.values, 0)
        terms = self.objective(outputs, batch, advantages)
        terms["value_loss"] = value_loss(outputs.value, old_value, returns, self.settings.value_clip)
        terms["loss"] = terms["policy_loss"] + self.settings.value_weight * terms["value_loss"]
        if outputs.entropy is not None:
            terms["loss"] = terms["loss"] - self.settings.entropy_bonus * outputs.entropy
        ratio = probability_ratio(outputs, batch).detach()
        terms["approx_kl"] = ratio - 1 - ratio.log()
        return terms

    def _forward_as_old(self, rollout: Rollout, rows: Tensor, needs: Needs) -> Outputs:
        """A forward pass before any update, which `rollout` keeps as the old policy of `rows`."""
        wants_kl = needs.kl_to_old is not None
        outputs = self.policy(rollout[rows], replace(needs, kl_to_old=None, distribution=wants_kl))
        if rollout.log_prob is None:
            rollout.log_prob = torch.zeros_like(rollout.rewards)
        rollout.log_prob[rows] = outputs.log_prob.detach()
        if outputs.distribution is not None:
            if rollout.distribution is None:
                shape = (len(rollout), *outputs.distribution.shape[1:])
                rollout.distribution = outputs.distribution.new_zeros(shape)
            rollout.distribution[rows] = outputs.distribution.detach()
            outputs.kl_to_old = torch.zeros_like(outputs.log_prob)  # Its gradient here is 0 too.
        return outputs

    @torch.no_grad()
    def _kl_to_old(self, rollout: Rollout) -> float:
        """The mean KL between the updated policy and the one that collected the rollout."""
        kept = rollout[rollout.weights.nonzero()[:, 0]]
        kl = torch.zeros_like(kept.rewards)
        for rows in self.policy.split(kept):
            outputs = self.policy(kept[rows], Needs(kl_to_old=self.needs.kl_to_old))
            assert outputs.kl_to_old is not None
            kl[rows] = outputs.kl_to_old
        return float(mean(kl, kept.action_weights))


def loss_shares(minibatch: Rollout, aggregate: str) -> Tensor:
    """[batch, time] Each action's share of the loss. Counts are global, so no split changes the gradient."""
    weights = minibatch.action_weights
    if aggregate == "tokens":
        return weights / total(weights)
    if aggregate == "sequences":
        weights = weights / minibatch.action_mask.sum(dim=1, keepdim=True).clamp(min=1)
        return weights / total(minibatch.weights)
    return weights / (total(minibatch.weights) * weights.shape[1])
