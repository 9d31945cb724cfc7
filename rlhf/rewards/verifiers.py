"""Rewards that a rule can check."""

import re
from decimal import Decimal
from typing import Any

from rlhf.data.rows import Completion, text_of

_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:/\d+)?"
)
# With more lines after it, only a number follows the mark, since "#### Step 3" is a Markdown heading.
_MARK = re.compile(
    r"####(?= *[-−$]*[\d,.]+ *$|[^\n]*\s*\Z)(?![^\n]*\\boxed)([^\n]*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}",
    re.MULTILINE,
)


def length(completion_ids: list[list[int]], target: int) -> list[float]:
    """0 at `target` tokens, and −1 for each `target` tokens away from it."""
    if target < 1:
        raise ValueError("target must be at least 1")
    return [-abs(len(ids) - target) / target for ids in completion_ids]


def regex(completions: list[Completion], pattern: str, whole: bool = False) -> list[float]:
    """1 if `pattern` is found in the completion or, with `whole`, matches all of it. A dot spans lines."""
    compiled = re.compile(pattern, re.DOTALL)
    find = compiled.fullmatch if whole else compiled.search
    return [float(bool(find(text_of(completion)))) for completion in completions]


def exact_answer(completions: list[Completion], answer: list[Any]) -> list[float | None]:
    """1 if the completion's final answer is the row's. It does not apply to a row without one."""
    rewards: list[float | None] = []
    for completion, given in zip(completions, answer, strict=True):
        right = "" if given is None else _marked(str(given)) or str(given).strip()
        rewards.append(float(_matches(text_of(completion), right)) if right else None)
    return rewards


def _matches(completion: str, right: str) -> bool:
    marked = _marked(completion)
    if not _NUMBER.fullmatch(right.removeprefix("$")):
        return (marked or completion).strip().rstrip(".").casefold() == right.rstrip(".").casefold()
    if marked is None:
        numbers = _NUMBER.findall(completion)[-1:]
    else:
        marked = re.sub(r"\\text\{[^{}]*\}|\\(?=[$%])|\\[!, ]|\{(?=,\})|(?<=\{,)\}", "", marked)
        # Several numbers would be several guesses, and \sqrt{2} is not 2.
        numbers = [] if re.search(r"[\\^√π]", marked) else _NUMBER.findall(marked)
    return len(numbers) == 1 and _value(numbers[0]) == _value(right)


def _marked(text: str) -> str | None:
    """What the last mark holds: the line after ####, as in GSM8K, or \\boxed{…}."""
    marks = [found[1] if found[1] is not None else found[2] for found in _MARK.finditer(text)]
    return marks[-1].strip() if marks else None


def _value(number: str) -> Decimal | str:
    plain = re.sub("[,$]", "", number).replace("−", "-")
    return plain if "/" in plain else Decimal(plain)
