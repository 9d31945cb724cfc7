from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.cursor import DataCursor, grouped_batches
from rlhf.data.splits import read_held_out_prompts, read_pairs, read_prompts
from rlhf.recipe.data import DataSettings, PairDataSettings
from tests.tiny import write_rows

ROWS = [{"prompt": f"q{n % 200}", "chosen": f"a{n}", "rejected": "b", "topic": n % 20} for n in range(600)]


def prompts_of(rows):
    return {row.prompt for row in rows}


@pytest.mark.parametrize("split_by", [None, "Topic"])
def test_every_stage_holds_out_the_same_prompts_and_no_two_roles_share_one(tmp_path, split_by):
    keys = {"held_out": 0.2, "split_by": split_by}
    pairs = read_pairs(PairDataSettings(train=write_rows(tmp_path / "a.jsonl", ROWS), **keys))
    prompts = read_prompts(DataSettings(train=write_rows(tmp_path / "b.jsonl", ROWS[::-1]), **keys))
    assert prompts_of(pairs.eval) == prompts_of(prompts.eval) and 20 <= len(prompts_of(pairs.eval)) <= 70
    roles = [pairs.train, pairs.validation, pairs.eval]
    assert sum(map(len, roles)) == 600 and 50 <= len(pairs.validation) <= 60 and pairs.overlap == 0
    groups = [{int(prompt[1:]) % (20 if split_by else 200) for prompt in prompts_of(rows)} for rows in roles]
    assert sum(map(len, groups)) == len(set.union(*groups))


def test_one_prompt_is_never_set_aside_whole(tmp_path):
    pairs = read_pairs(PairDataSettings(train=write_rows(tmp_path / "a.jsonl", [ROWS[0]] * 400)))
    assert (len(pairs.train), pairs.validation, pairs.held_out) == (400, [], False)


def test_overlap_and_unused_held_out_rows_are_reported(tmp_path, capsys):
    train = [ROWS[0], {"chosen": "x", "rejected": "y"}]
    held = [
        ROWS[1],
        ROWS[200] | {"prompt": [{"role": "user", "content": "q0"}]},
        {"chosen": "z", "rejected": "x"},
    ]
    files = {
        "train": write_rows(tmp_path / "a.jsonl", train),
        "eval": write_rows(tmp_path / "b.jsonl", held * 2),
    }
    assert read_pairs(PairDataSettings(**files)).overlap == 4
    read_pairs(PairDataSettings(**files, max_eval_rows=3))
    report = capsys.readouterr().err
    assert "sample of 3 of 6 held-out rows" in report and "4 of 6 held-out rows overlap" in report


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 3))
def test_each_epoch_uses_every_row_once(rows, size, seed):
    cursor = DataCursor(rows, size, seed)
    stream = [row for _ in range(2 * rows) for row in cursor.next_batch()]
    assert sorted(stream[:rows]) == sorted(stream[rows : 2 * rows]) == list(range(rows))
    assert set(Counter(stream).values()) == {2 * size}


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 10), st.integers(0, 3))
def test_a_group_that_fits_a_batch_is_never_split_and_each_epoch_is_whole(sizes, size, seed):
    rows = iter(range(sum(sizes)))
    groups = [list(islice(rows, count)) for count in sizes]
    batches = list(islice(grouped_batches(groups, size, seed), 2 * sum(sizes)))
    stream = [row for batch in batches for row in batch]
    assert (
        sorted(stream[: sum(sizes)]) == sorted(stream[sum(sizes) : 2 * sum(sizes)]) == list(range(sum(sizes)))
    )
    for batch in batches:
        assert 0 < len(batch) <= size
        assert all(len({batch.count(row) for row in group}) == 1 for group in groups if len(group) <= size)


def test_with_few_topics_one_is_still_held_out(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    assert len(read_pairs(PairDataSettings(train=path, split_by="topic", held_out=1e-9)).eval) == 30


def test_rows_that_were_trained_on_are_never_called_held_out(tmp_path):
    train = write_rows(tmp_path / "a.jsonl", ROWS[:100])
    for read, settings in ((read_prompts, DataSettings), (read_pairs, PairDataSettings)):
        assert not read(settings(train=train, eval=train)).held_out
        mixed = read(settings(train=train, eval=write_rows(tmp_path / "b.jsonl", ROWS[90:110])))
        assert mixed.held_out and prompts_of(mixed.eval) == {f"q{n}" for n in range(100, 110)}


def test_a_finished_run_is_evaluated_on_what_it_did_not_train_on(tmp_path):
    train = write_rows(tmp_path / "a.jsonl", ROWS[:200])
    prompts, pairs = read_prompts(DataSettings(train=train)), read_pairs(PairDataSettings(train=train))
    for changed in ({"eval": train}, {"held_out": 0.5}):
        assert read_held_out_prompts(DataSettings(train=train, **changed), prompts.train).eval == prompts.eval
        assert read_pairs(PairDataSettings(train=train, **changed), pairs).eval == pairs.eval


def test_evaluation_samples_the_whole_file_and_every_stage_takes_the_same_sample(tmp_path):
    rows = [{"prompt": f"e{n}", "chosen": "a", "rejected": "b"} for n in range(400)]
    keys = {"train": write_rows(tmp_path / "a.jsonl", ROWS[:5]), "max_eval_rows": 40}
    pairs = read_pairs(PairDataSettings(eval=write_rows(tmp_path / "b.jsonl", rows), **keys)).eval
    prompts = read_prompts(DataSettings(eval=write_rows(tmp_path / "c.jsonl", rows[::-1]), **keys)).eval
    assert len(pairs) == 40 and prompts_of(pairs) == prompts_of(prompts)
    assert min(Counter(int(pair.prompt[1:]) // 100 for pair in pairs)[quarter] for quarter in range(4)) >= 4
