"""Failures of the machine, as messages that say what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rlhf.core.budget import is_out_of_memory
from rlhf.core.distributed import process_count, process_index
from rlhf.errors import PeerLost, RunFailed

TO_SAVE_MEMORY = (
    "Lower token_budget, or set activation_checkpointing: true, lora: {rank: 16}, critic: shared or, on "
    "several processes, sharding: fsdp. --dry_run estimates the need."
)


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise RunFailed(f"Out of memory. {TO_SAVE_MEMORY}") from error
        if process_count() > 1 and re.search("Connection (closed|reset) by|gloo.*Broken pipe", str(error)):
            raise PeerLost(f"Process {process_index()} stops, because another has ended.") from error
        raise
