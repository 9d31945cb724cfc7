"""A reward model's report card: one HTML file that needs no network. It quotes the data, as text."""

from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment

from rlhf.data.rows import Pair, as_messages
from rlhf.runs.tables import headline_rows
from rlhf.terminal import printable

MISTAKES_SHOWN = 8
SHOWN_CHARACTERS = 1200


class Mistake(NamedTuple):
    pair: Pair
    confidence: float
    """The model's probability that the rejected reply is the better one."""


def report_card(name: str, summary: dict[str, Any], mistakes: list[Mistake]) -> str:
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    before, after = summary["eval"]["before"], summary["eval"]["after"]
    heading, *rows = headline_rows(before, after)
    page = Environment(autoescape=True, trim_blocks=True).from_string(source)
    return page.render(
        name=name,
        steps=summary["steps"],
        after=after,
        heading=heading,
        rows=rows,
        mistakes=mistakes,
        shown=_shown,
    )


def _shown(text: Any, keep_end: bool = False) -> str:
    turns = as_messages(text)
    whole = "\n\n".join(f"{turn['role']}: " * (len(turns) > 1) + turn["content"] for turn in turns)
    if len(whole) > SHOWN_CHARACTERS:
        whole = "…" + whole[-SHOWN_CHARACTERS:] if keep_end else whole[:SHOWN_CHARACTERS] + "…"
    return printable(whole)
