"""Moved to `rlhf.reports.comparison`."""

from rlhf.reports.comparison import result_table as result_table
from rlhf.reports.comparison import spending_table as spending_table
from rlhf.reports.comparison import variance_table as variance_table
from rlhf.reports.comparison import verdicts as verdicts
