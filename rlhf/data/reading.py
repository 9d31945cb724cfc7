"""The one reader, behind `rlhf data` and every trainer."""

from collections.abc import Iterator
from itertools import combinations

from rlhf.data.layouts import example_rows, judged_row, prompt_row
from rlhf.data.record import Record
from rlhf.data.rows import Pair, PromptRow, ReplyRow, text_of
from rlhf.data.sources import TRAIN_SPLITS, read_records
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.recipe.data import ReadingSettings
from rlhf.terminal import counting


def records(
    source: str, settings: ReadingSettings, split: str | None, usual: tuple[str, ...] = TRAIN_SPLITS
) -> Iterator[Record]:
    record = None
    for where, cells in counting(read_records(source, settings, split, usual), "Reading"):
        yield (record := Record(cells, where, settings.columns))
    if record is None:
        raise UserError(f"{source} has no rows.")


def usable_prompts(record: Record, tally: Tally) -> list[PromptRow]:
    tally.seen += 1
    row = prompt_row(record)
    if not row.prompt:
        tally.drop("have an empty prompt", row.where)
    return [row] if row.prompt else []


def usable_examples(record: Record, tally: Tally) -> list[ReplyRow]:
    tally.seen += 1
    rows = [row for row in example_rows(record) if text_of(row.replies[0]).strip()]
    if not rows:
        tally.drop("have no reply to learn, or none that won", record.where)
    elif not (rows[0].prompt or rows[0].is_document):
        tally.note("have no prompt", record.where)
    return rows


def usable_pairs(record: Record, tally: Tally, keep_ties: bool) -> list[Pair]:
    """A ranking of n replies gives n(n − 1)/2 pairs, and from then on the tally counts pairs."""
    row = judged_row(record)
    if len(row.replies) > 2:
        tally.unit = "pairs"
    pairs = []
    for pair in _pairs(row):
        tally.seen += 1
        if pair.chosen == pair.rejected:
            tally.drop("have identical sides", row.where)
        elif pair.tie and not keep_ties:
            tally.drop("are ties", row.where)
        elif pair.margin < 0:
            tally.drop("score the rejected reply above the chosen one", row.where)
        else:
            pairs.append(pair)
            _remark_on(pair, tally)
    return pairs


def _pairs(row: ReplyRow) -> Iterator[Pair]:
    best_first = sorted(range(len(row.replies)), key=row.ranks.__getitem__)
    for better, worse in combinations(best_first, 2):
        margin = row.scores[better] - row.scores[worse] if row.scores else 0.0
        is_tie = row.ranks[better] == row.ranks[worse]
        yield Pair(row.prompt, row.replies[better], row.replies[worse], row.where, margin, is_tie)


def _remark_on(pair: Pair, tally: Tally) -> None:
    if pair.tie:
        tally.note("are ties, as soft labels", pair.where)
    if not pair.prompt:
        tally.note("have no prompt", pair.where)
    if pair.margin:
        tally.note("have a margin", pair.where)
    if any(isinstance(reply, str) and not reply.strip() for reply in pair.replies):
        tally.note("have an empty reply", pair.where)
    if any(isinstance(reply, list) and len(reply) > 1 for reply in pair.replies):
        tally.note("part before their last turn", pair.where)
