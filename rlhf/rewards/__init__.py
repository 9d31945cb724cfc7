"""Ready reward functions. In a recipe: `rewards: [{function: rlhf.rewards:length, args: {target: 40}}]`."""

from rlhf.rewards.endpoint import judge
from rlhf.rewards.rules import exact_answer, length, regex

__all__ = ["exact_answer", "judge", "length", "regex"]
