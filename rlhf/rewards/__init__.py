"""Ready reward functions. In a recipe: `rewards: [{function: rlhf.rewards:length, args: {target: 40}}]`."""

from rlhf.rewards.llm_judge import judge
from rlhf.rewards.verifiers import exact_answer, length, regex

__all__ = ["exact_answer", "judge", "length", "regex"]
