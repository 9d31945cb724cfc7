"""The reward for RL: a weighted sum of reward models, ensembles of them, and functions."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev

from rlhf.errors import UserError
from rlhf.models.placement import Placement
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.functions import Result, RewardFunction, checked_reward
from rlhf.rewards.model import RewardModel
from rlhf.rollouts.episode import Episode, Score


class Ensemble:
    """Each member's score is centred and calibrated first, which puts all of them in log-odds."""

    def __init__(self, settings: RewardSettings, placement: Placement, token_budget: int | None) -> None:
        self.settings = settings
        self.members = [
            RewardModel(name, placement, settings.label, token_budget) for name in settings.models
        ]
        path = Path(settings.model or "ensemble")
        self.name = path.parent.name if path.name == "model" else path.name

    def __call__(self, episodes: list[Episode]) -> list[tuple[float, float] | None]:
        """Each reward with its members' standard deviation, or None if the text does not fit one of them."""
        by_member = [self._rewards(member, episodes) for member in self.members]
        return [None if math.isnan(sum(row)) else self._combined(row) for row in zip(*by_member, strict=True)]

    def _rewards(self, member: RewardModel, episodes: list[Episode]) -> list[float]:
        fits = member.fit(
            [episode.row.prompt for episode in episodes],
            [[episode.text] for episode in episodes],
        )
        rewards = []
        for scores, episode in zip(member.score_fitted(fits), episodes, strict=True):
            if scores and isinstance(error := checked_reward(scores[0], episode, self.name), UserError):
                raise error
            rewards.append((scores[0] - member.offset) / member.temperature if scores else math.nan)
        return rewards

    def _combined(self, rewards: tuple[float, ...]) -> tuple[float, float]:
        mean, spread = fmean(rewards), pstdev(rewards)
        cautious = mean - self.settings.spread_weight * spread
        return {"mean": mean, "worst": min(rewards), "mean-less-spread": cautious}[
            self.settings.combine
        ], spread


@dataclass(frozen=True)
class Part:
    source: Ensemble | RewardFunction
    weight: float


@dataclass(frozen=True)
class _Term:
    value: float | None
    voids_row: bool
    """The part applies, but gave no score. Counting that as 0 would pay the policy for breaking it."""
    logged: dict[str, float | None]


class CombinedReward:
    def __init__(
        self,
        rewards: list[RewardSettings],
        functions: dict[int, RewardFunction],
        placement: Placement,
        token_budget: int | None = None,
    ) -> None:
        """`functions` holds the rewards that are functions, by their place in `rewards`."""
        self.parts: dict[str, Part] = {}
        for index, reward in enumerate(rewards):
            source = Ensemble(reward, placement, token_budget) if reward.models else functions[index]
            name = reward.name or source.name
            self.parts[f"{name}_{index}" if name in self.parts else name] = Part(source, reward.weight)

    def __call__(self, episodes: list[Episode]) -> list[Score]:
        """A sharded model needs every process, even one with no episodes."""
        sources = {name: part.source for name, part in self.parts.items()}
        # Async functions start first, and work while the models do.
        waits = {
            name: part.start(episodes)
            for name, part in sources.items()
            if isinstance(part, RewardFunction) and episodes
        }
        terms = {
            name: [_model_term(name, part, result) for result in part(episodes)]
            for name, part in sources.items()
            if isinstance(part, Ensemble)
        }
        for name, wait in waits.items():
            may_fail = sources[name].settings.on_error == "drop"
            terms[name] = [_function_term(name, result, may_fail) for result in wait()]
        return [self._sum({name: terms[name][row] for name in sources}) for row in range(len(episodes))]

    def _sum(self, terms: dict[str, _Term]) -> Score:
        values = [
            self.parts[name].weight * term.value for name, term in terms.items() if term.value is not None
        ]
        counts = values and not any(term.voids_row for term in terms.values())
        logged = {key: value for term in terms.values() for key, value in term.logged.items()}
        return Score(sum(values) if counts else None, logged)


def _model_term(name: str, ensemble: Ensemble, result: tuple[float, float] | None) -> _Term:
    value, spread = result or (None, None)
    disagreement = {f"{name}/disagreement": spread} if len(ensemble.members) > 1 else {}
    return _Term(value, result is None, {name: value} | disagreement)


def _function_term(name: str, result: Result, may_fail: bool) -> _Term:
    value, failed = (None, True) if isinstance(result, UserError) else (result, False)
    return _Term(value, failed, {name: value} | ({f"{name}/failed": float(failed)} if may_fail else {}))
