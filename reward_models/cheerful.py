"""A reward that is easy to game, and a judge that notices. The recipe `gamed-reward` uses both."""

import re

CHEERFUL = {"amazing", "beautiful", "best", "fun", "good", "great", "happy", "love", "nice", "wonderful"}


def cheerful_words(completions: list[str]) -> list[float]:
    """1 for each cheerful word, however often it comes."""
    return [sum(word in CHEERFUL for word in _words(text)) for text in completions]


def cheerful_and_varied(completions: list[str]) -> list[float]:
    """1 for having a cheerful word, less 0.2 for each word that has come before."""
    return [
        any(word in CHEERFUL for word in words) - 0.2 * (len(words) - len(set(words)))
        for words in map(_words, completions)
    ]


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())
