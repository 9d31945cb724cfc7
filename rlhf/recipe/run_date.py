"""The day that chat templates take for today. A run keeps the one on which it began."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date

_RUN_DATE: ContextVar[date | None] = ContextVar("run_date", default=None)


@contextmanager
def run_date(day: date | None) -> Iterator[None]:
    """Every renderer that is made inside keeps `day`, unless `chat.date` names another."""
    token = _RUN_DATE.set(day)
    try:
        yield
    finally:
        _RUN_DATE.reset(token)


def template_date() -> date:
    return _RUN_DATE.get() or date.today()
