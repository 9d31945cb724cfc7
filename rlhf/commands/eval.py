"""`rlhf eval`"""

from typing import Any

from rlhf.evaluating import evaluate
from rlhf.recipe.overrides import parse_flags
from rlhf.terminal import print_json


def run(run: str, data: str | None, json: bool, flags: list[str], **options: Any) -> None:
    given = {key: value for key, value in options.items() if value is not None}
    result = evaluate(run, parse_flags(flags) | given, data)
    if json:
        print_json(result)
        return

    from rlhf.analysis.evaluation_tables import evaluation_tables
    from rlhf.runs.tables import headline_rows, print_table

    if "prompts" in result:
        tables, verdicts = evaluation_tables(result)
    else:
        tables, verdicts = (
            [headline_rows(result["before"], result["after"])],
            result["after"].get("concerns", []),
        )
    for heading, *rows in tables:
        print_table(
            heading, [[cell.replace(" (", "\n(") for cell in row] for row in rows]
        )  # To fit 80 columns.
    for verdict in verdicts:
        print(f"- {verdict}")
