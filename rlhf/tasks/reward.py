"""`task: reward`: fit a Bradley-Terry reward model to preference pairs."""

import os
from dataclasses import dataclass

import torch

from rlhf.core.distributed import gather, own_share, total
from rlhf.core.weights import Weights
from rlhf.data.order import batch_rows
from rlhf.data.rows import ReplyRow, as_messages
from rlhf.data.splits import Splits
from rlhf.lm.loading import context_length, freeze_lower_layers, load_config, load_tokenizer
from rlhf.lm.packing import Ids
from rlhf.lm.rendering import Renderer, keep_fitting
from rlhf.lm.sizes import token_budget
from rlhf.recipe.schema import RewardRecipe
from rlhf.reward.model import CONFIG_KEY
from rlhf.reward.preferences import calibration_error, preference_loss, wins
from rlhf.reward.scorer import Scorer
from rlhf.reward.untrained import choose_pad_token, load_with_score_head
from rlhf.tasks.base import Metrics
from rlhf.tasks.language import LanguageTrainer


@dataclass(frozen=True)
class Pair:
    sides: list[Ids]
    """The chosen text and the rejected one, each with its prompt."""
    length_margin: int
    """How many characters longer the chosen reply is."""


class RewardTrainer(LanguageTrainer):
    def __init__(self, recipe: RewardRecipe, rows: Splits[ReplyRow]) -> None:
        super().__init__(recipe)
        self.recipe = recipe
        config, self.tokenizer = load_config(recipe.model), load_tokenizer(recipe.model)
        limit = min(recipe.data.max_tokens, context_length(config, self.tokenizer))
        renderer = Renderer(self.tokenizer, recipe.chat)
        self.train_pairs = _render_pairs(rows.train, renderer, limit)
        self.eval_pairs = _render_pairs(rows.eval, renderer, limit)
        self.held_out = rows.held_out
        self.steps = recipe.step_count(len(self.train_pairs), recipe.batch_size)

        self.model = load_with_score_head(recipe.model, self.device)
        choose_pad_token(self.model, self.tokenizer, [ids for pair in self.train_pairs for ids in pair.sides])
        freeze_lower_layers(self.model, recipe.freeze)
        self.scorer = Scorer(self.model, limit)
        self.weights = Weights([(self.model.parameters(), recipe.optimizer.lr)], recipe.optimizer, self.dtype)
        self.token_budget = recipe.token_budget or token_budget(self.model)
        self._scores_at_step: tuple[int, torch.Tensor] | None = None

    def _learn(self) -> Metrics:
        size = self.recipe.batch_size
        rows = batch_rows(len(self.train_pairs), size, self.steps_done, self.recipe.seed)
        pairs = [self.train_pairs[rows[place]].sides for place in own_share(size)]
        seen = []
        for batch in self.scorer.split(pairs, self.token_budget):
            chosen, rejected = self.scorer([ids for row in batch for ids in pairs[row]]).view(-1, 2).T
            (preference_loss(chosen - rejected).sum() / size).backward()
            seen.append((chosen - rejected).detach())
        margins = torch.cat(seen)
        return {
            "loss": float(total(preference_loss(margins))) / size,
            "accuracy": float(total(wins(margins))) / size,
            "margin": float(total(margins)) / size,
            "tokens": sum(len(ids) for row in rows for ids in self.train_pairs[row].sides),
            "grad_norm": self.weights.step(),
        }

    def evaluate(self) -> Metrics:
        chosen, rejected = self._eval_scores().T
        margins = chosen - rejected
        return {
            "accuracy": float(wins(margins).mean()),
            "length_baseline": float(
                wins(torch.tensor([pair.length_margin for pair in self.eval_pairs])).mean()
            ),
            "ece": calibration_error(margins),
            "loss": float(preference_loss(margins).mean()),
            "rows": len(margins),
            "held_out": self.held_out,
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        chat = self.recipe.chat.model_dump(mode="json", exclude={"template"})  # The tokenizer holds that.
        setattr(self.model.config, CONFIG_KEY, {"offset": float(self._eval_scores().mean()), "chat": chat})
        super().save(folder)

    def _eval_scores(self) -> torch.Tensor:
        """[pairs, 2] for the held-out pairs, computed once for each state of the weights."""
        if self._scores_at_step is None or self._scores_at_step[0] != self.steps_done:
            share = [self.eval_pairs[place].sides for place in own_share(len(self.eval_pairs))]
            scores = gather(self.scorer.score_groups(share, self.token_budget))
            self._scores_at_step = self.steps_done, torch.tensor(scores)
        return self._scores_at_step[1]


def _render_pairs(rows: list[ReplyRow], renderer: Renderer, limit: int) -> list[Pair]:
    described = f"{limit} tokens (data.max_tokens, or the model's limit)"
    pairs = []
    for row, fit in keep_fitting(
        rows, lambda row: renderer.replies(row.prompt, row.replies, limit), described
    ):
        chosen, rejected = (sum(len(turn["content"]) for turn in as_messages(reply)) for reply in row.replies)
        pairs.append(Pair(fit.ids, chosen - rejected))
    return pairs
