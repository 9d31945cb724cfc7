import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.parallel import collectives


@given(st.lists(st.integers(0, 100), max_size=30), st.integers(1, 6))
def test_shares_cover_the_batch_and_none_is_far_over_its_part(costs, count):
    shares = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "process_count", lambda: count)
        for index in range(count):
            patch.setattr(collectives, "process_index", lambda index=index: index)
            shares.append(collectives.balance_by_tokens(costs))
    assert [index for share in shares for index in share] == list(range(len(costs)))
    assert len(costs) < count or all(shares)
    assert max(sum(costs[index] for index in share) for share in shares) <= sum(costs) / count + 1.5 * max(
        costs, default=0
    )
