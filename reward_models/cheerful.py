"""A reward that is easy to game, and a judge that notices. The recipe `gamed-reward` uses both."""

import re
from typing import Any

CHEERFUL = {"amazing", "beautiful", "best", "fun", "good", "great", "happy", "love", "nice", "wonderful"}


def cheerful_words(completions: list[Any]) -> list[float]:
    """1 for each cheerful word, however often it comes."""
    return [sum(word in CHEERFUL for word in _words(completion)) for completion in completions]


def cheerful_and_varied(completions: list[Any]) -> list[float]:
    """1 for having a cheerful word, minus 0.2 for each word that has come before."""
    return [
        any(word in CHEERFUL for word in words) - 0.2 * (len(words) - len(set(words)))
        for words in map(_words, completions)
    ]


def _words(completion: Any) -> list[str]:
    """A completion is a string, or messages if its prompt was messages."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return re.findall(r"[a-z]+", text.lower())
