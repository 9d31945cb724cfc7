"""A recipe's training, validation and held-out rows."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic

import numpy as np

from rlhf.data.conversions import Conversion, converted
from rlhf.data.feedback import Tally, annotator_agreement
from rlhf.data.reading import (
    Group,
    RowCounts,
    example_groups,
    pair_groups,
    paired,
    prompt_groups,
    prompt_key,
    rated_by,
    rated_groups,
    records,
    stable_hash,
)
from rlhf.data.record import Record
from rlhf.data.rows import (
    CompletionRow,
    Pair,
    PromptRow,
    Row,
    as_messages,
    feedback_kind,
    prompt_only,
    written_text,
)
from rlhf.data.sources import EVAL_SPLITS
from rlhf.errors import UserError
from rlhf.recipe.data import DataSettings, PairDataSettings, SftDataSettings
from rlhf.terminal import note

Reader = Callable[[Iterator[Record], RowCounts, str | None], Iterable[Group[Row]]]
"""From records, their counts and `data.split_by`, to the usable rows."""

# Below these, setting rows aside would cost more than it could tell.
MIN_ROWS_TO_HOLD_OUT = 50
MIN_ROWS_TO_VALIDATE = 300
VALIDATION_ROWS = (50, 2000)


@dataclass(frozen=True)
class Splits(Generic[Row]):
    """The rows of a run, by what they are for."""

    train: list[Row]
    eval: list[Row]
    """They report the score, and do nothing else."""
    held_out: bool
    """False when `eval` repeats training rows, because there are no others."""
    validation: list[Row] = field(default_factory=list)
    """They pick and calibrate the model."""
    overlapping: frozenset[str] = frozenset()
    """Where the rows of `eval` are whose prompt or, without one, whose completion is in another split."""
    agreement: dict[str, float | None] = field(default_factory=dict)
    """Figures on how well the annotators agree, if rows have several votes."""

    @property
    def overlap(self) -> int:
        return sum(row.where in self.overlapping for row in self.eval)


def read_prompts(settings: DataSettings) -> Splits[PromptRow]:
    return _finish(settings, *_hold_out(settings, prompt_groups))


def read_held_out_prompts(
    settings: DataSettings, trained: list[PromptRow] | None = None
) -> Splits[PromptRow]:
    """The same, where `eval` alone may be given. `trained` is what a finished run really trained on."""
    if trained is None and settings.train is not None:
        return read_prompts(settings)
    return _finish(settings, _singly(trained or []), _evaluated(settings, prompt_groups))


def read_examples(settings: DataSettings) -> Splits[CompletionRow]:
    min_rating = settings.min_rating if isinstance(settings, SftDataSettings) else None
    return _finish(settings, *_hold_out(settings, partial(example_groups, min_rating=min_rating)))


def read_decided_pairs(settings: DataSettings) -> Splits[Pair]:
    """For DPO: without ties, and with none set aside for validation. Thumbs and ratings become pairs."""

    def reader(found: Iterator[Record], counts: RowCounts, split_by: str | None) -> Iterable[Group[Pair]]:
        column, found = rated_by(found)
        if column is None:
            return pair_groups(found, counts, split_by)
        return paired(rated_groups(found, counts, split_by, column=column), counts)

    return _finish(settings, *_hold_out(settings, reader))


def read_pairs(settings: PairDataSettings, trained: Splits[Any] | None = None) -> Splits[Any]:
    """For a reward model: pairs or, from thumbs or ratings, completions that each have a `rating`.

    With `trained`, the splits of a finished run, only the rows to evaluate it on are read.
    """
    tallies: Counter[Tally] = Counter()
    kinds: set[str] = set() if trained is None else {feedback_kind(trained.train[0])}

    def reader(found: Iterator[Record], counts: RowCounts, split_by: str | None) -> Iterable[Group[Any]]:
        column, found = rated_by(found)
        kinds.add("pairs" if column is None else "ratings" if column == "rating" else "thumbs")
        if len(kinds) > 1:
            raise UserError(f"The data mix {' and '.join(sorted(kinds))}. All splits must be of one kind.")
        counts.tallies = tallies
        if column is None:
            return pair_groups(found, counts, split_by, settings.ties == "soft")
        return rated_groups(found, counts, split_by, column=column)

    if trained is not None:
        train, validation, held = (
            _singly(trained.train),
            _singly(trained.validation),
            _evaluated(settings, reader),
        )
    elif settings.validation is not None:
        train, held = _hold_out(settings, reader)
        validation = _read(records(settings.validation, settings, None, EVAL_SPLITS), reader)
        _overlapping(validation, "validation", train)
    else:
        train, held = _hold_out(settings, reader)
        train, validation = _partition(train, _for_validation(train, settings.validation_share))
    if kinds != {"pairs"} and len({row.rating for row in _rows(train)}) == 1:
        raise UserError(f"All the training rows' {kinds.pop()} are the same, so there is nothing to learn.")
    splits = _finish(settings, train, _decided(held, "held-out"), _decided(validation, "validation"))
    splits.agreement.update(annotator_agreement(tallies))
    return splits


READERS: dict[str, Callable[[Any], Splits[Any]]] = {
    "policy": read_prompts,
    "sft": read_examples,
    "dpo": read_decided_pairs,
    "reward": read_pairs,
}
"""By task. Each takes the recipe's `data`."""


def without_trained(splits: Splits[Row], trained: list[Any]) -> Splits[Row]:
    """Without the held-out rows that the starting model was `trained` on, in an earlier stage or run."""
    if not (trained and splits.held_out and splits.eval):
        return splits
    if isinstance(splits.eval[0], PromptRow):
        trained = list(map(prompt_only, trained))
    others = _singly(trained)
    if not (unseen := _not_trained_on(_singly(splits.eval), others)):
        note("The starting model was trained on all the evaluation rows. Give others with data.eval.")
        return replace(splits, held_out=False)
    fresh = _keep(unseen, lambda row: row.where not in splits.overlapping)
    overlapping = splits.overlapping | _overlapping(fresh, "held-out", others)
    return replace(splits, eval=_rows(unseen), overlapping=overlapping)


def _read(found: Iterator[Record], reader: Reader[Row], split_by: str | None = None) -> list[Group[Row]]:
    groups = list(reader(found, counts := RowCounts(), split_by))
    counts.report()
    return groups


def _rows(groups: Iterable[Group[Row]]) -> list[Row]:
    return [row for group in groups for row in group.rows]


def _hold_out(settings: DataSettings, reader: Reader[Row]) -> tuple[list[Group[Row]], list[Group[Row]]]:
    """The groups that are not held out, and those that are."""
    if settings.train is None:
        raise UserError("The recipe has no data. Give it with --data.train=FILE.")
    groups = _read(records(settings.train, settings, settings.train_split), reader, settings.split_by)
    if settings.eval is not None or settings.eval_split is not None:
        held = records(settings.eval or settings.train, settings, settings.eval_split, EVAL_SPLITS)
        return groups, _read(held, reader)
    hashes = np.array([group.split_hash for group in groups])
    is_held = hashes < settings.held_out
    if settings.held_out > 0 and not is_held.any():  # With few prompts, none may fall below the share.
        is_held = hashes == hashes.min()
    if len(_rows(groups)) < MIN_ROWS_TO_HOLD_OUT or is_held.all():
        return groups, []
    return _partition(groups, is_held)


def _evaluated(settings: DataSettings, reader: Reader[Row]) -> list[Group[Row]]:
    """The groups to evaluate on, whether or not they turn out to be held out."""
    if settings.eval is not None:
        return _read(records(settings.eval, settings, settings.eval_split, EVAL_SPLITS), reader)
    rest, held = _hold_out(settings, reader)
    return held or rest


def _singly(rows: list[Row]) -> list[Group[Row]]:
    return [Group([row], 0.0) for row in rows]


def _for_validation(groups: list[Group[Row]], share: float) -> np.ndarray:
    """[groups] Whole prompts with the highest hashes, since the lowest are held out."""
    hashes = np.array([group.split_hash for group in groups])
    by_row = np.sort(np.repeat(hashes, [len(group.rows) for group in groups]))
    if share == 0 or len(by_row) < MIN_ROWS_TO_VALIDATE:
        return np.zeros(len(groups), bool)
    lowest = by_row[-int(np.clip(share * len(by_row), *VALIDATION_ROWS))]
    return (hashes >= lowest) & ((by_row >= lowest).mean() <= max(0.5, share + 0.1))


def _partition(groups: list[Group[Row]], marked: np.ndarray) -> tuple[list[Group[Row]], list[Group[Row]]]:
    """The groups that are not marked, and those that are."""
    return [groups[at] for at in np.flatnonzero(~marked)], [groups[at] for at in np.flatnonzero(marked)]


def _keep(groups: list[Group[Row]], is_kept: Callable[[Row], bool]) -> list[Group[Row]]:
    kept = (group._replace(rows=list(filter(is_kept, group.rows))) for group in groups)
    return [group for group in kept if group.rows]


def _is_decided(row: PromptRow | Pair | CompletionRow) -> bool:
    return not (isinstance(row, Pair) and row.tie)


def _decided(groups: list[Group[Row]], name: str) -> list[Group[Row]]:
    counts = RowCounts(f"{name} pairs")
    for row in counts.each(_rows(groups), "Reading"):
        if not _is_decided(row):
            counts.drop("are ties, which have no right answer to test", row.where)
    counts.report()
    return _keep(groups, _is_decided)


def _finish(
    settings: DataSettings,
    train: list[Group[Row]],
    held: list[Group[Row]],
    validation: list[Group[Row]] | None = None,
) -> Splits[Row]:
    others = train + (validation or [])
    splits = partial(Splits, _rows(train), validation=_rows(validation or []))
    if not held:
        note("No rows are held out, so evaluation repeats training rows. Give others with data.eval.")
        return splits(_rows(_sample(_keep(train, _is_decided) or train, settings.max_eval_rows)), False)
    if not (unseen := _not_trained_on(held, others)):
        note(
            "All the evaluation rows are training rows too, so none are held out. Give others with data.eval."
        )
        return splits(_rows(_sample(held, settings.max_eval_rows)), False)
    if (count := len(_rows(unseen))) > settings.max_eval_rows:
        note(f"Using a sample of {settings.max_eval_rows:,} of {count:,} held-out rows (data.max_eval_rows).")
    sample = _sample(unseen, settings.max_eval_rows)
    return splits(_rows(sample), True, overlapping=_overlapping(sample, "held-out", others))


def _sample(groups: list[Group[Row]], size: int) -> list[Group[Row]]:
    """A uniform sample of rows, in their order. It goes by hashes of prompts, so stages share it."""
    rows = _rows(groups)
    if len(rows) <= size:
        return groups
    converted(Conversion.EVAL_SAMPLE)
    keys: list[float] = []
    seen: Counter[float] = Counter()
    for group in groups:
        prompt = stable_hash(prompt_key(group.rows[0]))
        keys += [stable_hash([prompt, seen[prompt] + index]) for index in range(len(group.rows))]
        seen[prompt] += len(group.rows)
    picked = {id(rows[index]) for index in np.argsort(keys)[:size]}
    return _keep(groups, lambda row: id(row) in picked)


def _not_trained_on(held: list[Group[Row]], others: list[Group[Row]]) -> list[Group[Row]]:
    """Without the rows that `others` repeat: the same prompt, with the same completions if it has any."""
    # Only the few held-out keys are kept, since a set of all would take as much memory as the rows.
    met = {key for group in held for key in _row_keys(group)}
    met.intersection_update(key for group in others for key in _row_keys(group))
    repeats = [
        row for group in held for row, key in zip(group.rows, _row_keys(group), strict=True) if key in met
    ]
    if 0 < len(repeats) < (count := len(_rows(held))):
        converted(Conversion.EVAL_OVERLAP)
        note(
            f"Left out {len(repeats):,} of {count:,} evaluation rows that are training rows too. "
            f"The first is {repeats[0].where}."
        )
    repeated = set(map(id, repeats))
    return _keep(held, lambda row: id(row) not in repeated)


def _row_keys(group: Group[Row]) -> Iterator[tuple[int, Hashable]]:
    for row, prompt in zip(group.rows, _prompt_hashes(group), strict=True):
        yield prompt, None if isinstance(row, PromptRow) else frozenset(map(written_text, row.completions))


def _prompt_hashes(group: Group[Row]) -> list[int]:
    """For each row. A dialogue's turns are hashed once, however many rows share them."""
    first = group.rows[0]
    prefixes = [hash(repr(first.template_kwargs))]
    for turn in as_messages(first.context if isinstance(first, CompletionRow) else first.prompt):
        prefixes.append(hash((prefixes[-1], turn["content"] if len(turn) == 2 else written_text([turn]))))
    return [prefixes[getattr(row, "context_turns", None) or -1] for row in group.rows]


def _overlapping(groups: list[Group[Row]], name: str, others: list[Group[Row]]) -> frozenset[str]:
    met = {mark for group in groups for marks in _marks(group) for mark in marks}
    met.intersection_update(mark for group in others for marks in _marks(group) for mark in marks)
    found = [
        row.where
        for group in groups
        for row, marks in zip(group.rows, _marks(group), strict=True)
        if not met.isdisjoint(marks)
    ]
    if found:
        note(
            f"{len(found):,} of {len(_rows(groups)):,} {name} rows overlap with training: their prompt or, "
            f"without one, a completion is there too. That flatters the model. The first is {found[0]}."
        )
    return frozenset(found)


def _marks(group: Group[Row]) -> Iterator[list[Hashable]]:
    """For each row, its prompt or, without one, its completions."""
    has_prompt = bool(group.rows[0].prompt)
    for row, prompt in zip(group.rows, _prompt_hashes(group), strict=True):
        yield (
            [prompt] if has_prompt or isinstance(row, PromptRow) else list(map(written_text, row.completions))
        )
