"""Did it improve? Evaluation, comparisons over seeds, their statistics, and alarms."""
