import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlhf.models.packing import group_by_length, pack, split_by_budget
from tests.tiny import checked, make_model

sequences = st.lists(st.lists(st.integers(4, 6), min_size=1, max_size=7), min_size=1, max_size=9)


@given(sequences)
def test_a_pack_holds_each_distinct_prefix_once(rows):
    tree = pack(rows)
    assert len(tree.ids) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    assert [tree.ids[path].tolist() for path in tree.paths] == rows
    assert [tree.positions[path].tolist() for path in tree.paths] == [list(range(len(row))) for row in rows]


@given(sequences, st.integers(1, 20))
def test_micro_batches_hold_every_row_once_within_the_budget(rows, budget):
    batches = split_by_budget([[row] for row in rows], budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    assert all(len(batch) == 1 or len(pack([rows[i] for i in batch]).ids) <= budget for batch in batches)


def test_a_shared_prefix_counts_once_against_the_budget():
    rows = [[[7] * 50 + [last]] for last in range(10)]
    assert len(split_by_budget(rows, 60)) == 1
    assert len(split_by_budget(rows, 60, shares=False)) == 10


def test_a_long_row_does_not_pad_the_short_ones():
    assert group_by_length([5, 400, 6, 390, 7], slack=20) == [[1, 3], [4, 2, 0]]


PLAIN, PACKED = make_model("mistral"), checked(make_model("mistral"))


@given(sequences, st.sampled_from([0, 120]))
@torch.no_grad()
def test_a_rows_numbers_do_not_depend_on_its_neighbours(rows, long_tail):
    rows = [rows[0] + [9] * long_tail, *rows[1:]]
    expected = torch.cat([PLAIN.model(torch.tensor([row])).last_hidden_state[0] for row in rows])
    assert_close(PACKED.backbone(rows, [0] * len(rows)), expected, atol=2e-5, rtol=1e-5)
