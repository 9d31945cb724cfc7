"""Preloaded by `multiprocessing`'s fork server, and imported nowhere else.

A terminal signals a reward's pool too, and the step cannot end without it. Forked workers inherit the run's
handlers, and so outlive the signal. Those of the fork server, the default since Python 3.14, inherit these.
"""

import signal
from contextlib import ExitStack

from rlhf.parallel.signals import die_of, handling_stops

_handlers = ExitStack()
_handlers.enter_context(handling_stops(lambda number: die_of(number) if number == signal.SIGTERM else None))
