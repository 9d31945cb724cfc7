"""What reading does to rows beyond taking them as they are, recorded as it does so.

A run that began under release 0.1.0, which did none of this, reports them when it resumes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum


class Conversion(Enum):
    """Each value is a clause for that report."""

    TEXT_TABLE = "a .txt file that holds a table or JSON Lines is read as such"
    REPEATED_HEADINGS = "repeated headings are skipped"
    TRAILING_SPACE = "lines of a .txt file lose their trailing spaces"
    PRINTED_MESSAGES = "turns that were saved as text are read as messages"
    DECIMAL_COMMAS = "rewards get numbers such as 3,5 in a file with semicolons as 3.5"
    ROLES = "other names of roles become system, user, assistant and tool"
    SYSTEM = "a column such as `system_prompt`, or a dialogue beside the prompt, gives the system turn"
    CONTEXT = "`context` or `passage` joins the prompt"
    HISTORY = "`history` joins the prompt"
    TOOL_CALLS = "tool calls are put in the standard layout"
    REASONING = "reasoning in another field becomes `reasoning_content`"
    ZERO_WEIGHT = "turns with `weight: 0` are not trained on"
    THUMBS = "rows without a thumb up are left out"
    UNREADABLE = "rows that cannot be read are left out"
    REFUSED = "rows that the chat template cannot express are left out"
    TEXT_ONLY = "rows keep only their text, since none can be rendered whole"
    EVAL_SAMPLE = "the evaluation rows are a sample, and not the first ones"
    EVAL_OVERLAP = "evaluation leaves out rows that are training rows too"
    PARAMETER = "a column reaches a reward function in other spellings too"
    BOUND_KEYWORD = "a column no longer replaces a keyword that is bound to a reward function"


_recorded: ContextVar[set[Conversion] | None] = ContextVar("conversions", default=None)


@contextmanager
def recording(found: set[Conversion]) -> Iterator[None]:
    """Adds to `found` each conversion that is made meanwhile."""
    token = _recorded.set(found)
    try:
        yield
    finally:
        _recorded.reset(token)


def converted(conversion: Conversion) -> None:
    if (found := _recorded.get()) is not None:
        found.add(conversion)
