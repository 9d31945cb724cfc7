"""The errors that end a command with a message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A fault in the recipe, the data or the user's code. The message names the cause. Exit status 2."""


class RewardFailed(UserError):
    """A reward or the judge gave no scores. Every process raises it, before the step changes any weight."""


class RunFailed(Exception):
    """The run cannot go on, for a cause that the message names, such as a full disk. Exit status 1."""


class TrainingDiverged(RunFailed):
    """The numbers stopped being finite."""


class PeerLost(RunFailed):
    """Another process has ended. The cause is its error, and not this one."""


class Stopped(KeyboardInterrupt):
    """A signal asked the run to stop, and it has. The exit status is 128 and the signal's number."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
