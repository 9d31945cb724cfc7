"""Rewards that a rule can check."""

import re
from typing import Any

from rlhf.data.rows import Completion, text_of
from rlhf.models.reasoning import KNOWN_FORMATS, final_answer
from rlhf.rewards.answers import gold_answers, is_correct

_NAMES_A_REASONING_TAG = re.compile(
    "|".join(
        re.escape(tag.lstrip("<[/|")) for known in KNOWN_FORMATS for tag in (known.opening, known.closing)
    )
)


class NoAnswer(float):
    """The 0 that a ready function gives when there is nothing to score. A negative weight turns it into 1."""


def length(completion_ids: list[list[int]], target: int) -> list[float]:
    """0 at `target` tokens, and −1 for each `target` tokens away from it."""
    if target < 1:
        raise ValueError("target must be at least 1")
    return [-abs(len(ids) - target) / target for ids in completion_ids]


def regex(
    completions: list[Completion],
    pattern: str,
    whole: bool = False,
    final_answers: list[str | None] | None = None,
) -> list[float]:
    """1 if `pattern` is found in the answer or, with `whole`, matches all of it. A dot spans lines.

    A pattern that names a reasoning tag checks the format, and so reads the reasoning too.
    """
    compiled = re.compile(pattern, re.DOTALL)
    find = compiled.fullmatch if whole else compiled.search
    if _NAMES_A_REASONING_TAG.search(re.sub(r"[\\()]", "", pattern)):
        final_answers = list(map(text_of, completions))
    texts = answers_of(completions, final_answers)
    return [NoAnswer() if text is None else float(bool(find(text))) for text in texts]


def exact_answer(
    completions: list[Completion], answer: list[Any], final_answers: list[str | None] | None = None
) -> list[float | None]:
    """1 if the completion's final answer is the row's. It does not apply to a row without one."""

    def score(text: str | None, golds: list[str]) -> float | None:
        if not golds:
            return None
        return NoAnswer() if text is None else float(any(is_correct(text, gold) for gold in golds))

    rows = zip(answers_of(completions, final_answers), map(gold_answers, answer), strict=True)
    return [score(text, golds) for text, golds in rows]


def answers_of(completions: list[Completion], final_answers: list[str | None] | None) -> list[str | None]:
    """A trainer gives `final_answers`, since it knows whether the prompt opened the reasoning."""
    if final_answers is not None:
        return final_answers
    return [final_answer(text_of(completion)) for completion in completions]
