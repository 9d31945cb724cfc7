"""Reward functions to copy. In a recipe: `rewards: [{function: examples.py:brevity, args: {tokens: 40}}]`.

A function names the arguments that it wants, and returns a number or None for each completion.
"""

from typing import Any


def brevity(completion_ids: list[list[int]], tokens: int = 32) -> list[float]:
    """0 up to `tokens`, then falling to −1 at twice that length."""
    return [-min(max(len(ids) / tokens - 1, 0), 1) for ids in completion_ids]


def finishes(finished: list[bool]) -> list[float]:
    """1 for a reply that ended by itself."""
    return [float(done) for done in finished]


def mentions_answer(completions: list[Any], answer: list[str | None]) -> list[float | None]:
    """1 if the reply holds the data's `answer` column. It does not apply to a row without one."""
    texts = [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions]
    return [float(str(right) in text) if right else None for text, right in zip(texts, answer, strict=True)]
