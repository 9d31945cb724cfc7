"""`rlhf report`"""

from rlhf.reporting import report
from rlhf.terminal import note


def run(runs: list[str], output: str | None) -> None:
    note(f"The report is {report(*runs, output=output)}")
