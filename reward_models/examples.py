"""Reward functions to copy. In a recipe: `rewards: [{function: examples.py:brevity, args: {tokens: 40}}]`.

A function names the arguments that it wants, and returns a number or None for each completion.
Each of `completions` is a string, or a list of messages if its prompt was messages. `completion_ids` and
`final_answers` have one form for both.
"""


def brevity(completion_ids: list[list[int]], tokens: int = 32) -> list[float]:
    """0 up to `tokens`, then falling to −1 at twice that length."""
    return [-min(max(len(ids) / tokens - 1, 0), 1) for ids in completion_ids]


def finishes(finished: list[bool]) -> list[float]:
    """1 for a completion that ended by itself."""
    return [float(done) for done in finished]


def mentions_answer(final_answers: list[str | None], answer: list[str | None]) -> list[float | None]:
    """1 if the text after any reasoning holds the `answer` column. It does not apply to a row without one."""
    return [
        None if right in (None, "") else float(str(right) in (text or ""))
        for text, right in zip(final_answers, answer, strict=True)
    ]
