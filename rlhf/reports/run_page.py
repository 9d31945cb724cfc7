"""Moved to `rlhf.reports.pages`."""

from rlhf.reports.pages import run_page as run_page
