"""The reward for RL: a weighted sum of models and functions."""

from dataclasses import dataclass

from rlhf.data.rows import Completion, Score
from rlhf.errors import UserError
from rlhf.lm.placement import Placement
from rlhf.recipe.rewards import RewardSettings
from rlhf.reward.ensemble import Ensemble
from rlhf.reward.functions import Result, RewardFunction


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


class RewardMix:
    def __init__(
        self,
        rewards: list[RewardSettings],
        functions: dict[int, RewardFunction],
        placement: Placement,
        token_budget: int | None = None,
    ) -> None:
        """`functions` holds the rewards that are functions, by their place in `rewards`."""
        self.parts: dict[str, Part] = {}
        for place, reward in enumerate(rewards):
            source = Ensemble(reward, placement, token_budget) if reward.models else functions[place]
            name = reward.name or source.name
            self.parts[f"{name}_{place}" if name in self.parts else name] = Part(source, reward.weight)

    def __call__(self, completions: list[Completion]) -> list[Score]:
        """A sharded model needs every process, even one with no completions."""
        sources = {name: part.source for name, part in self.parts.items()}
        # Async functions start first, and work while the models do.
        waits = {
            name: part.start(completions)
            for name, part in sources.items()
            if isinstance(part, RewardFunction) and completions
        }
        terms = {
            name: [_model_term(name, part, result) for result in part(completions)]
            for name, part in sources.items()
            if isinstance(part, Ensemble)
        }
        for name, wait in waits.items():
            may_fail = sources[name].settings.on_error == "drop"
            terms[name] = [_function_term(name, result, may_fail) for result in wait()]
        return [self._sum({name: terms[name][row] for name in sources}) for row in range(len(completions))]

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
