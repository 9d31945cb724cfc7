"""One reward model or several, as a reward for RL."""

import math
from pathlib import Path
from statistics import fmean, pstdev

from rlhf.data.rows import Completion
from rlhf.errors import UserError
from rlhf.lm.placement import Placement
from rlhf.recipe.rewards import RewardSettings
from rlhf.reward.functions import checked_reward
from rlhf.reward.model import RewardModel


class Ensemble:
    """Each member's score is centred and calibrated first, which puts all of them in log-odds."""

    def __init__(self, settings: RewardSettings, placement: Placement, token_budget: int | None) -> None:
        self.settings = settings
        self.members = [
            RewardModel(name, placement, settings.label, token_budget) for name in settings.models
        ]
        path = Path(settings.model or "ensemble")
        self.name = path.parent.name if path.name == "model" else path.name

    def __call__(self, completions: list[Completion]) -> list[tuple[float, float] | None]:
        """Each reward with its members' standard deviation, or None if the text does not fit one of them."""
        by_member = [self._rewards(member, completions) for member in self.members]
        return [None if math.isnan(sum(row)) else self._combined(row) for row in zip(*by_member, strict=True)]

    def _rewards(self, member: RewardModel, completions: list[Completion]) -> list[float]:
        fits = member.fit(
            [reply.row.prompt for reply in completions], [[reply.text] for reply in completions]
        )
        rewards = []
        for scores, completion in zip(member.score_fitted(fits), completions, strict=True):
            if scores and isinstance(error := checked_reward(scores[0], completion, self.name), UserError):
                raise error
            rewards.append((scores[0] - member.offset) / member.temperature if scores else math.nan)
        return rewards

    def _combined(self, rewards: tuple[float, ...]) -> tuple[float, float]:
        mean, spread = fmean(rewards), pstdev(rewards)
        cautious = mean - self.settings.spread_weight * spread
        return {"mean": mean, "worst": min(rewards), "mean-less-spread": cautious}[
            self.settings.combine
        ], spread
