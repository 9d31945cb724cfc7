"""Figures and lists as text, for the terminal and for pages."""

from collections.abc import Iterable, Mapping
from typing import Any

Table = list[list[str]]
"""A heading, and then rows."""


def with_interval(found: Mapping[str, Any] | None, form: str, is_share: bool = False) -> str:
    """`form` is a format such as `.2f`. The ends for a share stop at 0 and 1."""
    if found is None:
        return ""
    if found["low"] is None:
        return f"{found['mean']:{form}}"
    low, high = (max(found["low"], 0), min(found["high"], 1)) if is_share else (found["low"], found["high"])
    return f"{found['mean']:{form}} ({low:{form}} to {high:{form}})"


def listed(names: Iterable[str]) -> str:
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last
