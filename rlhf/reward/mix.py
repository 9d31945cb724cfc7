"""The reward for RL: a weighted sum of models and functions."""

from dataclasses import dataclass
from pathlib import Path

import torch

from rlhf.data.rows import Completion, Score
from rlhf.recipe.schema import Precision, RewardSettings
from rlhf.reward.functions import RewardFunction, checked_reward
from rlhf.reward.model import RewardModel


@dataclass(frozen=True)
class Part:
    source: RewardModel | RewardFunction
    weight: float


class RewardMix:
    def __init__(
        self,
        rewards: list[RewardSettings],
        functions: dict[int, RewardFunction],
        precision: Precision,
        device: torch.device,
    ) -> None:
        """`functions` holds the rewards that are functions, by their place in `rewards`."""
        self.parts: dict[str, Part] = {}
        for place, reward in enumerate(rewards):
            source: RewardModel | RewardFunction
            if reward.model is None:
                source, name = functions[place], functions[place].name
            else:
                source, path = RewardModel.load(reward.model, precision, device), Path(reward.model)
                name = path.parent.name if path.name == "model" else path.name
            name = reward.name or name
            self.parts[f"{name}_{place}" if name in self.parts else name] = Part(source, reward.weight)

    def __call__(self, completions: list[Completion]) -> list[Score]:
        by_part = {name: _score(part, name, completions) for name, part in self.parts.items()}
        rows = zip(*by_part.values(), strict=True)
        return [self._sum(dict(zip(by_part, values, strict=True))) for values in rows]

    def _sum(self, values: dict[str, float | None]) -> Score:
        """A function's None does not apply. A model's means a text too long for it, which voids the row.

        Counting that as 0 would pay the policy for outgrowing a model that scores it badly.
        """
        terms = [self.parts[name].weight * value for name, value in values.items() if value is not None]
        unread = any(
            values[name] is None and isinstance(part.source, RewardModel) for name, part in self.parts.items()
        )
        return Score(sum(terms) if terms and not unread else None, values)


def _score(part: Part, name: str, completions: list[Completion]) -> list[float | None]:
    if isinstance(part.source, RewardFunction):
        return part.source(completions)
    model = part.source
    groups = model.score_groups(
        [reply.row.prompt for reply in completions], [[reply.text] for reply in completions]
    )
    centred = [None if scores is None else scores[0] - model.offset for scores in groups]
    return [checked_reward(*pair, name) for pair in zip(centred, completions, strict=True)]
