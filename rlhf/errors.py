"""The errors that end a command with a message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A fault in the recipe, the data or the user's code. The message names the cause. Exit status 2."""


class TrainingDiverged(Exception):
    """The numbers stopped being finite. Exit status 1."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
