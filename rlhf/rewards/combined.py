"""The reward for RL: a weighted sum of reward models, ensembles of them, and functions."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from rlhf.errors import RewardFailed, UserError
from rlhf.models.placement import Placement
from rlhf.parallel.collectives import gather
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.functions import Result, RewardFunction, checked_reward
from rlhf.rewards.model import RewardModel
from rlhf.rewards.verifiers import NoAnswer
from rlhf.rollouts.episode import Episode, Score

# A model's rewards have no lowest value. No answer takes the lower of this one and the batch's lowest minus
# the margin: it loses within its batch, and a batch with no answer at all does not look good either.
NO_ANSWER_REWARD, NO_ANSWER_MARGIN = -5.0, 1.0

ModelReward = tuple[float | None, float | None]
"""A reward and its members' standard deviation. Both are None if the text does not fit one of the models."""


class Ensemble:
    """One reward model or several. Each score is centred and calibrated, which puts it in log-odds."""

    def __init__(self, settings: RewardSettings, placement: Placement, token_budget: int | None) -> None:
        self.settings = settings
        placement = replace(placement, quantized=settings.quantization is not None)
        self.members = [
            RewardModel(name, placement, settings.label, token_budget) for name in settings.models
        ]
        path = Path(settings.model or "ensemble")
        self.name = path.parent.name if path.name == "model" else path.name

    def score(self, episodes: list[Episode], failures: list[UserError]) -> list[ModelReward]:
        """It adds to `failures` and does not raise, since a sharded model's peers wait for its pass."""
        # An empty text stands in for no answer, so that every batch shows the model's scale.
        texts = [episode.scored_text(self.settings.include_reasoning) or "" for episode in episodes]
        by_member = [self._rewards(member, episodes, texts, failures) for member in self.members]
        return [self._combined(row) for row in zip(*by_member, strict=True)]

    def no_answer_reward(self, rewards: list[float]) -> float:
        """Given the whole batch's rewards. With a negative weight, a high score is the bad one."""
        sign = math.copysign(1, self.settings.weight)
        return sign * min([NO_ANSWER_REWARD, *(sign * reward - NO_ANSWER_MARGIN for reward in rewards)])

    def _rewards(
        self, member: RewardModel, episodes: list[Episode], texts: list[str], failures: list[UserError]
    ) -> list[float]:
        """NaN where there is no score."""
        rows = [episode.row for episode in episodes]
        prompts, template_kwargs = [row.prompt for row in rows], [row.template_kwargs for row in rows]
        try:
            fits = member.fit(prompts, [[text] for text in texts], template_kwargs, keep_reasoning=True)
        except UserError as error:
            failures.append(error)
            fits = [None] * len(episodes)
        rewards = []
        for scores, episode in zip(member.score_fitted(fits), episodes, strict=True):
            result = checked_reward(scores[0] if scores else None, episode, self.name)
            failures += [result.error] if result.error else []
            score = math.nan if result.value is None else result.value
            rewards.append((score - member.offset) / member.temperature)
        return rewards

    def _combined(self, rewards: tuple[float, ...]) -> ModelReward:
        if math.isnan(sum(rewards)):
            return None, None
        mean, spread = fmean(rewards), pstdev(rewards)
        cautious = mean - self.settings.spread_weight * spread
        by_rule = {"mean": mean, "worst": min(rewards), "mean-less-spread": cautious}
        return by_rule[self.settings.combine], spread


@dataclass(frozen=True)
class Part:
    """One reward of the sum."""

    source: Ensemble | RewardFunction
    weight: float


@dataclass(frozen=True)
class _Term:
    value: float | None
    drops_row: bool
    """The part applies, but gave no score. Counting that as 0 would pay the policy for breaking it."""
    logged: dict[str, float | None]
    metrics: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)


class CombinedReward:
    """Scores episodes with all of a recipe's `rewards`."""

    def __init__(
        self,
        rewards: list[RewardSettings],
        functions: dict[int, RewardFunction],
        placement: Placement,
        token_budget: int | None = None,
    ) -> None:
        """`functions` holds the rewards that are functions, by their index in `rewards`."""
        self.parts: dict[str, Part] = {}
        for index, reward in enumerate(rewards):
            source = Ensemble(reward, placement, token_budget) if reward.models else functions[index]
            name = reward.name or source.name
            self.parts[f"{name}_{index}" if name in self.parts else name] = Part(source, reward.weight)

    def set_progress(self, step: int, steps: int) -> None:
        """For `trainer_state`: the steps that are done, and those of the whole run."""
        for part in self.parts.values():
            if isinstance(part.source, RewardFunction):
                part.source.progress = (step, steps)

    def __call__(self, episodes: list[Episode]) -> list[Score]:
        """Every process calls it, even with no episodes. If a reward fails on one, all raise together."""
        sources = {name: part.source for name, part in self.parts.items()}
        functions = {name: source for name, source in sources.items() if isinstance(source, RewardFunction)}
        models = {name: source for name, source in sources.items() if isinstance(source, Ensemble)}
        failures: list[UserError] = []
        terms: dict[str, list[_Term]] = {}

        # Async functions start first, and work while the models do.
        waits = {name: function.start(episodes) for name, function in functions.items() if episodes}
        by_model = {name: model.score(episodes, failures) for name, model in models.items()}
        try:
            for name, wait in waits.items():
                terms[name] = [_function_term(name, functions[name], result) for result in wait()]
        except UserError as error:
            failures.append(error)

        processes = gather([(str(failures[0]) if failures else None, by_model)])
        if causes := [cause for cause, _ in processes if cause is not None]:
            raise RewardFailed(causes[0]) from next(iter(failures), None)
        for name, model in models.items():
            batch = [reward for _, shard in processes for reward, _ in shard[name] if reward is not None]
            no_answer = (model.no_answer_reward(batch), None)
            texts = [episode.scored_text(model.settings.include_reasoning) for episode in episodes]
            terms[name] = [
                _model_term(name, model, *(no_answer if text is None else reward))
                for text, reward in zip(texts, by_model[name], strict=True)
            ]
        return [self._sum({name: terms[name][row] for name in sources}) for row in range(len(episodes))]

    def _sum(self, terms: dict[str, _Term]) -> Score:
        values = [
            self.parts[name].weight * term.value for name, term in terms.items() if term.value is not None
        ]
        counts = values and not any(term.drops_row for term in terms.values())
        logged = {key: value for term in terms.values() for key, value in term.logged.items()}
        metrics, extras = defaultdict[str, list[float]](list), dict[str, Any]()
        for name, term in terms.items():
            for key, value in term.metrics.items():
                metrics[key] += [] if value is None else [value]
            extras |= {f"{name}/{key}" if key in extras else key: value for key, value in term.extras.items()}
        means = {key: fmean(found) if found else None for key, found in metrics.items()}
        return Score(sum(values) if counts else None, logged, means, extras)


def _model_term(name: str, ensemble: Ensemble, value: float | None, spread: float | None) -> _Term:
    disagreement = {f"{name}/disagreement": spread} if len(ensemble.members) > 1 else {}
    return _Term(value, value is None, {name: value} | disagreement)


def _function_term(name: str, function: RewardFunction, result: Result) -> _Term:
    value, failed = result.value, result.error is not None
    if isinstance(value, NoAnswer):  # The worse end of 0 to 1, which is 1 for a penalty.
        value = float(function.settings.weight < 0)
    logged = {name: value}
    if function.settings.on_error == "drop":
        logged[f"{name}/failed"] = float(failed)
        logged |= {f"{name}/refused": float(result.refused)} if function.is_judge else {}
    return _Term(value, failed, logged, result.metrics, result.extras)
