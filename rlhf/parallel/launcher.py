"""`launch` is in process_group.py."""

from rlhf.parallel.process_group import launch

__all__ = ["launch"]
