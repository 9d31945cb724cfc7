"""Messages to the user. They go to stderr, so that stdout holds only results."""

import os
import re
import sys

# Escape sequences and direction overrides would let a model's text rewrite the screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(text: str) -> None:
    if is_main_process():
        print(printable(text), file=sys.stderr, flush=True)
