"""Where a record keeps its replies, and how it says which is better."""

from typing import NamedTuple

from rlhf.data.record import Record
from rlhf.data.rows import Reply

MAX_REPLIES = 64
_SIDES = [
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
]
_VOTED = [("response_a", "response_b"), ("conversation_a", "conversation_b")]
_WINNERS = {"a": (0, 1), "b": (1, 0), "tie": (0, 0), "both_bad": (0, 0), "tie_(bothbad)": (0, 0)}
_MARKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}


class Judgement(NamedTuple):
    layout: str
    sides: list[Reply]
    """As the file has them: each a reply, or a whole dialogue."""
    ranks: tuple[float, ...]
    """Lower is better, and equal is a tie."""
    scores: tuple[float, ...] | None = None
    """Their differences are margins."""


def find_judgement(record: Record) -> Judgement | None:
    for names in _SIDES + _VOTED:
        if record.first_of(*names):
            sides = [record.text_or_messages(name) for name in names]
            verdict = _graded(record) if names in _SIDES else (_vote(record), None)
            return Judgement(" and ".join(names), sides, *verdict)
    is_ranking = "ranked" in record.cells or (
        "responses" in record.cells and record.first_of("scores", "ranks")
    )
    return _ranking(record) if is_ranking else None


def _graded(record: Record) -> tuple[tuple[float, ...], tuple[float, ...] | None]:
    """A blank cell is no grade."""
    margin, chosen, rejected = (
        None if not str(record.cells.get(name, "")).strip() else record.as_number(record[name], name)
        for name in ("margin", "score_chosen", "score_rejected")
    )
    if margin is not None:
        return (0, 1), (margin, 0)
    if chosen is None or rejected is None:
        return (0, 1), None
    return (0, int(chosen != rejected)), (chosen, rejected)


def _vote(record: Record) -> tuple[float, ...]:
    if "winner_model_a" not in record.cells:
        said = "_".join(str(record["winner"]).lower().split())
        if (ranks := _WINNERS.get(said.removeprefix("model_").removeprefix("response_"))) is None:
            raise record.fault(f"`winner` must be model_a, model_b, a, b or tie, not {record['winner']!r}")
        return ranks
    names = ("winner_model_a", "winner_model_b", "winner_tie")
    a, _, tie = marks = [_MARKS.get(str(record.cells.get(name, "")).strip().lower()) for name in names]
    if None in marks or marks.count(True) != 1:
        raise record.fault(f"exactly one of {', '.join(names)} must be 1, and the others 0")
    return (0, 0) if tie else (0, 1) if a else (1, 0)


def _ranking(record: Record) -> Judgement:
    name = "ranked" if "ranked" in record.cells else "responses"
    if not isinstance(cells := record[name], list) or not 2 <= len(cells) <= MAX_REPLIES:
        raise record.fault(f"`{name}` must be a list of 2 to {MAX_REPLIES} replies")
    sides = [record.as_text_or_messages(cell, name) for cell in cells]
    if name == "ranked":
        return Judgement("ranked", sides, tuple(range(len(sides))))
    by = "scores" if "scores" in record.cells else "ranks"
    if not isinstance(record[by], list) or len(record[by]) != len(sides):
        raise record.fault(f"`{by}` must be a list with a number for each of the {len(sides)} responses")
    sign = -1 if by == "scores" else 1
    return Judgement(
        f"responses and {by}", sides, tuple(sign * record.as_number(cell, by) for cell in record[by])
    )
