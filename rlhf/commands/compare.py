"""`rlhf compare`"""

from typing import Any

import yaml

from rlhf.comparing import compare
from rlhf.errors import RunFailed, UserError
from rlhf.recipe.overrides import parse_flags, parse_value
from rlhf.terminal import note, printable


def run(recipe: str, sweep: list[str], dry_run: bool, flags: list[str], **options: Any) -> None:
    given = {key: value for key, value in options.items() if value is not None}
    folder = compare(recipe, parse_flags(flags), dry_run, sweep=_parse_sweeps(sweep), **given)
    if dry_run:
        return

    from rlhf.analysis import comparison_tables as tables
    from rlhf.runs.tables import print_table

    result = folder.result
    shown = [tables.spending_table(result), tables.result_table(result, short=True)]
    if "gradient_variance" in result:
        shown.insert(0, tables.variance_table(result["gradient_variance"]))
    for heading, *rows in shown:
        print_table(heading, rows)
    for verdict in tables.verdicts(result):
        print(printable(f"- {verdict}"))
    note(f"The report is {folder.report}")
    if folder.failed:
        raise RunFailed(
            f"{len(folder.failed)} of {len(result['runs'])} runs failed. The same command tries them again."
        )


def _parse_sweeps(sweeps: list[str]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for sweep in sweeps:
        key, _, text = sweep.removeprefix("--").partition("=")
        if not (key and (values := _split(text))):
            raise UserError(f"Cannot read --sweep {sweep}. Write it as in --sweep optimizer.lr=1e-5,3e-5.")
        found.setdefault(key, []).extend(parse_value(key, value) for value in values)
    return found


def _split(text: str) -> list[str]:
    """As the items of a YAML list, so that a value may be a list or a mapping."""
    source = f"[{text}]"
    try:
        listed: Any = yaml.compose(source, yaml.SafeLoader)
    except yaml.YAMLError:
        return []
    return [
        item.value if isinstance(item.value, str) else source[item.start_mark.index : item.end_mark.index]
        for item in listed.value
    ]
