"""Moved to `rlhf.reports.pages`."""

from rlhf.reports.pages import report as report
