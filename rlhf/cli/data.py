"""`rlhf data`: print each row as it is understood."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from rlhf.data.formats import PROMPT_COLUMNS, find_judgement, scored_row
from rlhf.data.reading import RowCounts, records, usable_examples, usable_pairs, usable_prompts
from rlhf.data.record import Record
from rlhf.data.rows import Message, Prompt, as_messages
from rlhf.recipe.data import TieSettings
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.validation import validate_section
from rlhf.terminal import note, print_json


def run_data(file: str, sft: bool, flags: list[str]) -> None:
    settings = validate_section(TieSettings, parse_flags(flags), "data")
    found = records(file, settings, settings.train_split)
    first, counts = next(found), RowCounts()
    judgement = None if sft else find_judgement(first)
    if judgement:
        kind = f"preferences, as {judgement.layout}"
    else:
        kind = "examples" if sft else "completions" if "completion" in first.cells else "prompts"
    for record in chain([first], found):
        if judgement:
            lines = _pairs(record, counts, settings.ties == "soft")
        else:
            lines = {"examples": _examples, "completions": _completions, "prompts": _prompts}[kind](
                record, counts
            )
        for line in lines:
            print_json(line)
    note(f"{file} holds {kind}: {counts.kept:,} of {counts.seen:,} {counts.unit} are usable.")
    counts.report()
    if kind == "prompts" and len(first.cells) > 2:
        note("If they are preferences, name their columns: --data.columns='{chosen: NAME, rejected: NAME}'")


def _pairs(record: Record, counts: RowCounts, keep_ties: bool) -> Iterator[dict[str, Any]]:
    for pair in usable_pairs(record, counts, keep_ties):
        extras = {name: value for name, value in (("margin", pair.margin), ("tie", pair.tie)) if value}
        yield {"prompt": _turns(pair.prompt), "chosen": pair.chosen, "rejected": pair.rejected} | extras


def _examples(record: Record, counts: RowCounts) -> Iterator[dict[str, Any]]:
    for row in reversed(usable_examples(record, counts)):
        yield {"prompt": _turns(row.prompt), "completion": row.completions[0]}


def _completions(record: Record, counts: RowCounts) -> Iterator[dict[str, Any]]:
    counts.seen += 1
    row = scored_row(record)
    yield {"prompt": _turns(row.prompt), "completion": row.completions[0]}


def _prompts(record: Record, counts: RowCounts) -> Iterator[dict[str, Any]]:
    for row in usable_prompts(record, counts):
        used = {record.first_of(*PROMPT_COLUMNS), "system"}
        yield {"prompt": _turns(row.prompt)} | {
            key: cell for key, cell in row.columns.items() if key not in used
        }


def _turns(prompt: Prompt) -> list[Message]:
    return as_messages(prompt) if prompt else []
