"""What people said of a row's completions: a preference, votes, a ranking, a thumb or a rating."""

import re
from collections import Counter
from typing import Any, NamedTuple

from rlhf.data.cells import is_blank, parsed
from rlhf.data.conversions import Conversion, converted
from rlhf.data.prompts import alternating
from rlhf.data.record import PROMPT_COLUMNS, Record
from rlhf.data.rows import Completion
from rlhf.recipe.data import plain_vote

MAX_COMPLETIONS = 64
LABEL_COLUMNS = ("label", "kto_tag", "thumbs", "thumb", "thumbs_up", "liked", "feedback", "desirable")
VOTES_ADVICE = (
    ". For votes between `response_a` and `response_b`, say how they are written, as in "
    "data.votes: {columns: [vote1, vote2], a: 1, b: 2, tie: 0}"
)

_SIDES = [
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
]
_VOTED = [("response_a", "response_b"), ("conversation_a", "conversation_b")]
# These are sides only once `data.votes` has said that the rows hold votes.
_NUMBERED = [("first", "second")] + [
    (stem + a, stem + b)
    for stem in ("response", "completion", "output", "answer")
    for a, b in (("_a", "_b"), ("_0", "_1"), ("_1", "_2"), ("1", "2"))
]
_WINNERS = {"a": (0, 1), "b": (1, 0), "tie": (0, 0), "both_bad": (0, 0), "tie_(bothbad)": (0, 0)}
_MARKS = {"1": True, "true": True, "0": False, "false": False, "": False}


def _thumbs(up: str, down: str) -> dict[str, bool]:
    return dict.fromkeys(up.split(), True) | dict.fromkeys(down.split(), False)


_CLEAR_THUMBS = _thumbs(
    # With the words that a spreadsheet has for true and false in other languages.
    "true wahr vrai verdadero verdadeiro vero waar prawda истина "
    "thumbs_up thumbsup 👍 liked upvote desirable",
    "false falsch faux falso onwaar fałsz ложь thumbs_down thumbsdown 👎 disliked downvote undesirable",
)
# These are as often the classes of some other task.
_POSSIBLE_THUMBS = _thumbs("1 up like yes y good positive", "0 -1 down dislike no n bad negative")
_THUMB = re.compile(r"thumbs?_?(up|down)|[👍👎].?|(dis)?liked|(up|down)voted?")

Tally = tuple[int, int, int]
"""A row's votes for a, for b, and for a tie."""


class Judgement(NamedTuple):
    """A comparison of a row's completions."""

    layout: str
    sides: list[Completion]
    """As the file has them: each a completion, or a whole dialogue."""
    ranks: tuple[float, ...]
    """Lower is better, and equal is a tie."""
    scores: tuple[float, ...] | None = None
    is_margin: bool = False
    """Whether the difference between `scores` was given as a margin."""
    tally: Tally | None = None


def find_judgement(record: Record) -> Judgement | None:
    if record.votes is not None:
        found = next((names for names in _VOTED + _NUMBERED if len(record.filled(*names)) == 2), None)
        names = found or next((names for names in _VOTED + _NUMBERED if record.first_of(*names)), _VOTED[0])
        a, b, _ = tally = _tally(record)
        return Judgement("votes", _sides(record, names), (int(a < b), int(b < a)), tally=tally)
    for names in _SIDES + _VOTED:
        if record.first_of(*names):
            judgement = Judgement(" and ".join(names), _sides(record, names), (0, 1))
            return (
                _graded(record, judgement) if names in _SIDES else judgement._replace(ranks=_winner(record))
            )
    is_ranking = "ranked" in record.cells or (
        "responses" in record.cells and record.first_of("scores", "ranks")
    )
    return _ranking(record) if is_ranking else None


def turn_lists(record: Record) -> list[list[str | None]] | None:
    """Chatbot Arena's layout: the user's turns and each side's turns, as three lists of strings."""
    sides = _SIDES[0] if record.is_table and "chosen" in record.cells else _VOTED[0]
    if sides[0] not in record.cells:
        return None
    name, lists = record.first_of(*PROMPT_COLUMNS), []
    for column in (name, *sides):
        texts = parsed(record.cells.get(column or ""), record.where)
        if not (isinstance(texts, list) and texts and all(isinstance(text, str | None) for text in texts)):
            return None
        lists.append(texts)
    if len(set(map(len, lists))) > 1:
        if not record.strict:
            return None
        raise record.fault(
            f"`{name}`, `{sides[0]}` and `{sides[1]}` are lists of turns, but differ in length"
        )
    converted(Conversion.PRINTED_MESSAGES)
    record.mark_read(str(name), *sides)
    return lists


def _sides(record: Record, names: tuple[str, str]) -> list[Completion]:
    if (lists := turn_lists(record)) is None:
        return [record.text_or_messages(name) for name in names]
    questions, *answers = lists
    return [
        record.as_text_or_messages(alternating(questions, side), name)
        for name, side in zip(names, answers, strict=True)
    ]


def _graded(record: Record, judgement: Judgement) -> Judgement:
    """A blank cell is no grade."""
    margin, chosen, rejected = (
        record.as_number(record[name], name) if record.filled(name) else None
        for name in ("margin", "score_chosen", "score_rejected")
    )
    if margin is not None:
        return judgement._replace(scores=(margin, 0), is_margin=True)
    if chosen is None or rejected is None:
        return judgement
    return judgement._replace(ranks=(0, int(chosen != rejected)), scores=(chosen, rejected))


def _winner(record: Record) -> tuple[float, ...]:
    if "winner_model_a" not in record.cells:
        if "winner" not in record.cells:
            raise record.lacks("winner", VOTES_ADVICE)
        said = "_".join(str(record["winner"]).lower().split())
        if (ranks := _WINNERS.get(said.removeprefix("model_").removeprefix("response_"))) is None:
            problem = f"`winner` must be model_a, model_b, a, b or tie, not {str(record['winner'])[:40]!r}"
            raise record.fault(problem + VOTES_ADVICE)
        return ranks
    names = ("winner_model_a", "winner_model_b", "winner_tie")
    a, _, tie = marks = [
        _MARKS.get(plain_vote(record[name] if record.filled(name) else "")) for name in names
    ]
    if None in marks or marks.count(True) != 1:
        raise record.fault(f"exactly one of {', '.join(names)} must be 1, and the others 0")
    return (0, 0) if tie else (0, 1) if a else (1, 0)


def _tally(record: Record) -> Tally:
    assert record.votes is not None
    counts, sides = [0, 0, 0], record.votes.sides
    for name in filter(record.holds, record.votes.columns):
        cell = parsed(record.named(name, "data.votes"), record.where)
        for vote in cell if isinstance(cell, list) else [cell]:
            if (said := plain_vote(vote)) in sides:
                counts[sides[said]] += 1
            elif not is_blank(vote) and said != "nan":
                raise record.fault(
                    f"`{name}` holds {str(vote)[:40]!r}, but data.votes knows only {', '.join(sides)}"
                )
    return counts[0], counts[1], counts[2]


def annotator_agreement(tallies: Counter[Tally]) -> dict[str, float | None]:
    """How often two votes on a row are the same, and Fleiss' kappa, over the rows with several votes."""
    rows = {tally: count for tally, count in tallies.items() if sum(tally) > 1}
    if not (total := sum(rows.values())):
        return {}
    observed, shares = 0.0, [0.0, 0.0, 0.0]
    for tally, count in rows.items():
        votes = sum(tally)
        observed += count * sum(same * (same - 1) for same in tally) / (votes * (votes - 1)) / total
        shares = [share + count * same / votes / total for share, same in zip(shares, tally, strict=True)]
    chance = sum(share**2 for share in shares)
    kappa = (observed - chance) / (1 - chance) if chance < 1 - 1e-9 else None
    return {"annotator_agreement": observed, "annotator_kappa": kappa}


def _ranking(record: Record) -> Judgement:
    name = "ranked" if "ranked" in record.cells else "responses"
    if not isinstance(cells := record.structure(name), list) or not 2 <= len(cells) <= MAX_COMPLETIONS:
        raise record.fault(f"`{name}` must be a list of 2 to {MAX_COMPLETIONS} completions")
    sides = [record.as_text_or_messages(cell, name) for cell in cells]
    if name == "ranked":
        return Judgement("ranked", sides, tuple(range(len(sides))))
    by = "scores" if "scores" in record.cells else "ranks"
    if not isinstance(numbers := record.structure(by), list) or len(numbers) != len(sides):
        raise record.fault(f"`{by}` must be a list with a number for each of the {len(sides)} responses")
    sign = -1 if by == "scores" else 1
    return Judgement(
        f"responses and {by}", sides, tuple(sign * record.as_number(cell, by) for cell in numbers)
    )


def _word(cell: Any) -> str:
    return plain_vote(cell).replace(" ", "_").replace("-", "_", str(cell).strip()[:1].isalpha())


def _label_column(record: Record) -> str | None:
    return next(iter(record.filled(*LABEL_COLUMNS)), None)


def rating_column(record: Record) -> str | None:
    """The column that rates this row's one completion. Beside a rating, a label must be a clear thumb."""
    label = next((name for name in LABEL_COLUMNS if record.has_column(name)), None)
    if label is None or not record.has_column("rating"):
        return label or ("rating" if record.has_column("rating") else None)
    if "rating" in record.columns and label not in record.columns:
        return "rating"
    return label if label in record.columns or _word(record.cells.get(label)) in _CLEAR_THUMBS else "rating"


def thumb_or_rating(record: Record, column: str) -> float | None:
    """For a reward model or DPO, which have nothing else to train on. None for a blank."""
    if not record.filled(column) or (word := _word(record[column])) == "nan":
        return None
    if column == "rating":
        return record.as_number(record[column], column)
    if (thumb := (_CLEAR_THUMBS | _POSSIBLE_THUMBS).get(word)) is None:
        raise record.fault(
            f"`{column}` must be a thumb, such as true or 0, not {str(record[column])[:40]!r}. "
            f"If it is a rating, set data.columns to {{rating: {column}}}"
        )
    return thumb


def is_liked(record: Record, min_rating: float | None) -> bool | None:
    """For SFT, where `label` and `rating` are often something else. None if the row does not say."""
    verdicts = []
    if name := _label_column(record):
        word = _word(record.cells[name])
        if word in _CLEAR_THUMBS or name in record.columns or (name != "label" and word in _POSSIBLE_THUMBS):
            verdicts.append(thumb_or_rating(record, name))
        elif record.strict and word in _POSSIBLE_THUMBS:
            raise record.fault(
                f"`label` is {record[name]!r}, which might be a thumb or a class. Set data.columns to "
                "{label: label} to train only on the thumbs up, or to {label: null} to train on every row"
            )
    for name in record.unused_columns() if record.strict and not verdicts else ():
        if (
            isinstance(cell := record.cells.get(name), str)
            and len(cell) < 20
            and _THUMB.fullmatch(_word(cell))
        ):
            raise record.fault(
                f"`{name}` seems to hold thumbs. Set data.columns to {{label: {name}}} to train only on the "
                f"thumbs up, or to {{{name}: null}} to train on every row"
            )
    if min_rating is not None:
        if not record.has_column("rating") and not record.filled("rating"):
            raise record.lacks("rating", ". data.min_rating needs that column")
        rating = thumb_or_rating(record, "rating")
        verdicts.append(rating is not None and rating >= min_rating)
    elif (
        record.strict
        and record.filled("rating")
        and any(character.isdigit() for character in str(record.cells["rating"])[:2])
    ):
        raise record.fault(
            "the completions have a `rating`. Set data.min_rating to the lowest rating to train on, or "
            "data.columns to {rating: null} to train on every row"
        )
    return all(verdicts) if verdicts else None


def is_rated(records: list[Record], column: str) -> bool:
    """Whether `column` holds thumbs or ratings in these rows, rather than something else by that name."""
    filled = [record for record in records if record.filled(column)]
    if not filled or column in filled[0].columns:
        return bool(filled)
    if column == "rating":
        return any(record.number(record.cells[column]) is not None for record in filled)
    return all(_word(record.cells[column]) in _CLEAR_THUMBS | _POSSIBLE_THUMBS for record in filled)
