"""`task: dpo`: tune a language model directly on preference pairs (Rafailov et al. 2023), or by a variant."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.data.rows import Pair
from rlhf.data.splits import Splits
from rlhf.models.language_model import LanguageModel, scatter_actions
from rlhf.recipe.schema import DpoRecipe
from rlhf.rewards.bradley_terry import wins
from rlhf.trainers.datasets import Example
from rlhf.trainers.supervised import Loss, SupervisedTrainer

DISCOPOP_TEMPERATURE = 0.05
# The implicit reward is f′(π/π_ref) for the divergence's f. Each of these takes log(π/π_ref).
DIVERGENCES: dict[str, Callable[[Tensor], Tensor]] = {
    "reverse_kl": lambda log_ratio: log_ratio,
    "forward_kl": lambda log_ratio: -torch.expm1(-log_ratio),
    "js_divergence": lambda log_ratio: math.log(2) + F.logsigmoid(log_ratio),
    "alpha_divergence": lambda log_ratio: -2 * torch.expm1((-log_ratio / 2).clamp(max=80)),  # α = ½
}


@dataclass(frozen=True)
class PairScores:
    """What the losses are functions of."""

    chosen: Tensor
    """[pairs] The implicit reward β·f′(π/π_ref), which in plain DPO is β·log(π/π_ref)."""
    rejected: Tensor
    margin: Tensor
    """[pairs] chosen − rejected"""
    margin_per_token: Tensor
    """[pairs] The same, with each reward divided by its completion's length."""
    beta: float
    smoothing: float
    """The probability that a label is wrong."""


def _robust(x: PairScores) -> Tensor:
    """The logistic loss, made unbiased under flipped labels."""
    flipped = x.smoothing * F.softplus(x.margin)
    return ((1 - x.smoothing) * F.softplus(-x.margin) - flipped) / (1 - 2 * x.smoothing)


def _exo_pair(x: PairScores) -> Tensor:
    """The KL from the model's preference to the smoothed label."""
    log_p = F.logsigmoid(torch.stack([x.margin, -x.margin]))
    log_label = log_p.new_tensor([[1 - x.smoothing], [x.smoothing]]).log()
    return (log_p.exp() * (log_p - log_label)).sum(dim=0)


def _discopop(x: PairScores) -> Tensor:
    """A blend of the logistic and the exponential loss."""
    return torch.lerp(F.softplus(-x.margin), (-x.margin).exp(), (x.margin / DISCOPOP_TEMPERATURE).sigmoid())


def _udpo(x: PairScores) -> Tensor:
    """The log-likelihood of a label that may be flipped, scaled so that its steepest slope is 1."""
    odds = x.margin.new_tensor(x.smoothing / (1 - x.smoothing))
    log_likelihood = torch.logaddexp(F.logsigmoid(x.margin), odds.log() + F.logsigmoid(-x.margin))
    return -(1 + odds.sqrt()) / (1 - odds.sqrt()) * log_likelihood


# Each gives [pairs], under the name that TRL has for it. `sft` is a mean over tokens, so it stands apart.
PAIR_LOSSES: dict[str, Callable[[PairScores], Tensor]] = {
    "sigmoid": lambda x: F.softplus(-x.margin),
    "sigmoid_norm": lambda x: F.softplus(-x.margin_per_token),
    "hinge": lambda x: (1 - x.margin).relu(),
    "ipo": lambda x: ((x.margin_per_token - 0.5) / x.beta).square(),
    "sppo_hard": lambda x: ((x.chosen - 0.5).square() + (x.rejected + 0.5).square()) / x.beta**2,
    "bco_pair": lambda x: F.softplus(-x.chosen) + F.softplus(x.rejected),
    "nca_pair": lambda x: F.softplus(-x.chosen) + (F.softplus(x.chosen) + F.softplus(x.rejected)) / 2,
    "apo_zero": lambda x: (-x.chosen).sigmoid() + x.rejected.sigmoid(),
    "apo_down": lambda x: x.chosen.sigmoid() + (-x.margin).sigmoid(),
    "robust": _robust,
    "exo_pair": _exo_pair,
    "discopop": _discopop,
    "udpo": _udpo,
}


class DpoTrainer(SupervisedTrainer):
    """A pair's two completions share their prompt, in the policy's pass and in the reference's."""

    recipe: DpoRecipe

    def __init__(self, recipe: DpoRecipe, rows: Splits[Pair]) -> None:
        super().__init__(recipe, rows, reference=True)
        self._settings = recipe.loss

    def _loss_for(self, batch: Sequence[Example]) -> Loss:
        settings = self._settings
        # `sft` is the mean over all chosen tokens, times the mean of the pairs' weights.
        sft_scale = 1 / max(sum(len(texts[0]) - start for texts, start in batch), 1)
        if settings.use_weighting and "sft" in settings.loss_type:
            with torch.no_grad():
                weights = self._sum(batch, lambda examples: self._forward(self.policy, examples)[1].sum())
            sft_scale *= float(weights) / len(batch)

        def loss(examples: list[Example]) -> Tensor:
            assert self.reference is not None
            with torch.no_grad():
                reference, _ = self._forward(self.reference, examples)
            log_prob, weights = self._forward(self.policy, examples)
            lengths = _lengths(examples, log_prob.device)
            log_ratios = ((log_prob - reference) * self._token_weights(lengths)).sum(dim=2)
            scores = self._scores(log_ratios, lengths)
            total = log_prob.new_zeros(())
            for name, weight in settings.weighted_losses:
                if name == "sft":
                    total = total - weight * sft_scale * log_prob[:, 0].sum()
                else:
                    total = total + weight * (weights * PAIR_LOSSES[name](scores)).sum() / len(batch)
            return torch.stack([total, wins(log_ratios[:, 0] - log_ratios[:, 1]).detach().sum() / len(batch)])

        return loss

    def _forward(self, model: LanguageModel, examples: list[Example]) -> tuple[Tensor, Tensor]:
        """Log-probabilities [pairs, 2, time], which are 0 past a completion's end, and weights [pairs]."""
        tokens, log_collision = self._token_batch(examples), list[Tensor]()

        def observe(log_p: Tensor) -> None:
            log_collision.append((2 * log_p).logsumexp(dim=1))

        weighs = self._settings.use_weighting and model is self.policy
        by_action = model.backbone.passes.run(lambda: model.log_prob(tokens, observe if weighs else None))
        lengths = _lengths(examples, by_action.device)
        mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths[..., None]
        weights = by_action.new_ones(len(examples))
        if weighs:  # WPO: a pair counts by how likely the policy is to write it.
            relative = scatter_actions(by_action.detach() - torch.cat(log_collision), mask)
            weights = (relative.sum(dim=2) / lengths.clamp(min=1)).sum(dim=1).exp()
        return scatter_actions(by_action, mask), weights

    def _token_weights(self, lengths: Tensor) -> Tensor | float:
        """[pairs, 1, time] LD-DPO: tokens past the end of the shorter completion count `ld_alpha`."""
        if self._settings.ld_alpha is None:
            return 1.0
        time = torch.arange(int(lengths.max()), device=lengths.device)
        return torch.where(time < lengths.amin(dim=1)[:, None, None], 1.0, self._settings.ld_alpha)

    def _scores(self, log_ratios: Tensor, lengths: Tensor) -> PairScores:
        """Both are [pairs, 2]."""
        rewards = self.recipe.beta * DIVERGENCES[self._settings.f_divergence_type](log_ratios)
        (chosen, rejected), per_token = rewards.T, rewards / lengths.clamp(min=1)
        return PairScores(
            chosen,
            rejected,
            margin=chosen - rejected,
            margin_per_token=per_token[:, 0] - per_token[:, 1],
            beta=self.recipe.beta,
            smoothing=self._settings.label_smoothing,
        )


def _lengths(examples: list[Example], device: torch.device) -> Tensor:
    """[pairs, 2] The trained tokens of each completion."""
    return torch.tensor([[len(ids) - start for ids in texts] for texts, start in examples], device=device)
