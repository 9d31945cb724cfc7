"""`rlhf data`: print each row as it is understood or, with a model, exactly what SFT trains on."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Any

from rlhf.data.cells import plain_name
from rlhf.data.feedback import VOTES_ADVICE, annotator_agreement, find_judgement, is_rated, rating_column
from rlhf.data.formats import has_completion, scored_row
from rlhf.data.prompts import CONTEXT_COLUMNS
from rlhf.data.reading import (
    Group,
    RowCounts,
    example_groups,
    grouped,
    pair_groups,
    prompt_groups,
    rated_groups,
    records,
)
from rlhf.data.record import PROMPT_COLUMNS, SYSTEM_COLUMNS, Record
from rlhf.data.rows import CompletionRow, Pair, PromptRow, as_messages
from rlhf.data.splits import Splits
from rlhf.errors import UserError
from rlhf.recipe.data import SftDataSettings, TieSettings
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.paths import check_model_exists, model_in
from rlhf.recipe.schema import ChatSettings, SftRecipe
from rlhf.recipe.validation import validate_section
from rlhf.terminal import note, print_json

ROWS_THAT_DECIDE = 100
# What these hold is shown as part of the prompt.
_SHOWN_ALREADY = {*SYSTEM_COLUMNS, *CONTEXT_COLUMNS, "history", "tools", "functions", "chat_template_kwargs"}


def run_data(file: str, sft: bool, flags: list[str], model: str | None = None) -> None:
    if sft:
        return _show_examples(file, parse_flags(flags), model)
    if model is not None:
        raise UserError("--model shows what SFT trains on, so it needs --sft.")
    settings = validate_section(TieSettings, parse_flags(flags), "data")
    found = records(file, settings, settings.train_split)
    opening, counts = list(islice(found, ROWS_THAT_DECIDE)), RowCounts()
    first = opening[0]
    kind, groups = _understood(opening, chain(opening, found), counts, settings.ties == "soft")
    hidden = {first.first_of(*PROMPT_COLUMNS), *_SHOWN_ALREADY - settings.columns.keys()}
    for group in groups:
        for row in group.rows:
            print_json(_line(row, hidden))
    _report(file, kind, counts)
    if agreement := annotator_agreement(counts.tallies):
        note(f"Two annotators of a row agree {agreement['annotator_agreement']:.1%} of the time.")
    if kind == "prompts" and len(first.unused_columns()) > 1:
        names = "--data.columns='{chosen: NAME, rejected: NAME}'"
        note(f"If they are preferences, name their columns: {names}{VOTES_ADVICE}")


def _understood(
    opening: list[Record], found: Iterator[Record], counts: RowCounts, keep_ties: bool
) -> tuple[str, Iterable[Group[Any]]]:
    """What the rows are, by the first few, and the usable ones."""

    def completions(record: Record) -> list[CompletionRow]:
        counts.seen += 1
        return [scored_row(record)]

    if judgement := find_judgement(first := opening[0]):
        return f"preferences, as {judgement.layout}", pair_groups(found, counts, keep_ties=keep_ties)
    column = next(filter(None, map(rating_column, opening)), None)
    if column and is_rated(opening, column) and has_completion(first):
        return "ratings" if column == "rating" else "thumbs", rated_groups(found, counts, column=column)
    if "completion" in first.cells:
        return "completions", grouped(found, completions, counts, None)
    return "prompts", prompt_groups(found, counts)


def _line(row: PromptRow | Pair | CompletionRow, hidden: Iterable[str | None] = ()) -> dict[str, Any]:
    line: dict[str, Any] = {"prompt": as_messages(row.prompt) if row.prompt else []}
    if isinstance(row, Pair):
        extras: dict[str, Any] = {"margin": row.margin, "score_gap": row.score_gap, "tie": row.tie}
        line |= {"chosen": row.chosen, "rejected": row.rejected}
        line |= {name: value for name, value in extras.items() if value}
    elif isinstance(row, CompletionRow):
        line["completion"] = row.completions[0]
        if row.rating is not None:
            line["label" if isinstance(row.rating, bool) else "rating"] = row.rating
    else:
        line |= {name: cell for name, cell in row.columns.items() if plain_name(name) not in hidden}
    variables = dict(row.template_kwargs)
    extras = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
    return line | {name: value for name, value in extras.items() if value}


def _report(file: str, kind: str, counts: RowCounts) -> None:
    note(f"{file} holds {kind}: {counts.kept:,} of {counts.seen:,} {counts.unit} are usable.")
    counts.report()


def _show_examples(file: str, flags: dict[str, Any], model: str | None) -> None:
    chat_flags = {key: flags.pop(key) for key in list(flags) if key.startswith("chat.")}
    if chat_flags and model is None:
        raise UserError(f"--{min(chat_flags)} needs --model, whose tokenizer it applies to.")
    chat, data = (
        validate_section(ChatSettings, chat_flags, "chat"),
        validate_section(SftDataSettings, flags, "data"),
    )
    counts = RowCounts()
    groups = example_groups(records(file, data, data.train_split), counts, min_rating=data.min_rating)
    _report(file, "examples", counts)
    rows = [row for group in groups for row in group.rows]
    lines: Iterator[dict[str, Any]]
    if model is None:
        lines = map(_line, _in_file_order(rows))
    else:
        lines = _trained_text(SftRecipe(task="sft", model=model_in(model), data=data, chat=chat), rows)
    for line in lines:
        print_json(line)


def _in_file_order(rows: list[CompletionRow]) -> Iterator[CompletionRow]:
    """A dialogue's rows come with its last turn first."""
    for _, turns in groupby(rows, key=lambda row: row.where):
        yield from reversed(list(turns))


def _trained_text(recipe: SftRecipe, rows: list[CompletionRow]) -> Iterator[dict[str, Any]]:
    check_model_exists(recipe.model)

    from rlhf.trainers.datasets import SupervisedDataset

    dataset = SupervisedDataset(recipe, Splits(rows, [], held_out=False))
    for row in _in_file_order(dataset.train):
        example, decode = dataset.encode(row), dataset.renderer.decode
        ids = example.texts[0]
        context, whole = decode(ids[: example.start]), decode(ids)
        # Decoded alone, the target would lose a leading space under many tokenizers.
        target = whole[len(context) :] if whole.startswith(context) else decode(ids[example.start :])
        yield {"context": context, "target": target}
