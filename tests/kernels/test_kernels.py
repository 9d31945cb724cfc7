"""Each Triton kernel against plain torch in fp64. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytest.importorskip("triton")

from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rlhf.kernels import check_logit_kernels, elementwise, logits, paged_attention

# The interpreter has no bf16.
DTYPES = {torch.float32: 1e-5, torch.float16: 2e-3} | (
    {torch.bfloat16: 1e-2} if torch.cuda.is_available() else {}
)


def normal(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def assert_near(found, expected, dtype):
    assert (found.double() - expected).norm() <= DTYPES[dtype] * expected.norm()


def assert_same_function(fast, plain, joined):
    results = []
    for function, given in ((fast, joined.clone()), (plain, joined.double())):
        output = function(given.requires_grad_())
        output.backward(normal(given.device, *output.shape, dtype=joined.dtype).to(output))
        results.append((output, given.grad))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, joined.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu_on_the_parts_of_a_joined_product(gpu, dtype):
    assert_same_function(
        lambda joined: elementwise.swiglu(*joined.chunk(2, dim=1)),
        lambda joined: F.silu(joined[:, :1100]) * joined[:, 1100:],
        3 * normal(gpu, 3, 2200, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rotary_embedding_is_that_of_transformers(gpu, dtype):
    angles = normal(gpu, 5, 12).repeat(1, 2)
    turn = angles.cos().to(dtype), angles.sin().to(dtype)
    assert_same_function(
        lambda joined: torch.cat(elementwise.rotary(joined[:, :6], joined[:, 6:], *turn), dim=1),
        lambda joined: torch.cat(apply_rotary_pos_emb(joined[:, :6], joined[:, 6:], *turn), dim=1),
        normal(gpu, 5, 9, 24, dtype=dtype),
    )


def test_statistics_of_logits_and_their_gradient(gpu):
    given, actions = 3 * normal(gpu, 3, 5000) + 100, torch.tensor([0, 2048, 4999], device=gpu)
    exact, upstream = given.double().requires_grad_(), normal(gpu, 3, 2)
    plain = torch.distributions.Categorical(logits=exact)
    torch.stack([plain.log_prob(actions), plain.entropy()], dim=1).backward(upstream.double())
    found = torch.stack(logits.log_total_and_entropy(given), dim=1)
    assert_near(found[:, 0], exact.logsumexp(dim=1), torch.float32)
    assert_near(found[:, 1], plain.entropy(), torch.float32)
    gradient = logits.logits_gradient(given, actions, torch.cat([found, upstream], dim=1), torch.float32)
    assert_close(gradient.double(), exact.grad, atol=2e-5, rtol=1e-4)


def test_a_draw_is_the_token_that_a_running_sum_picks_and_is_never_impossible(gpu):
    given = 3 * normal(gpu, 20, 7000)
    given[:, :3] = given[:, 2000:4200] = given[:, -3:] = -torch.inf
    uniforms = torch.linspace(0, 1 - 2**-24, 20, device=gpu)
    tokens, log_prob = logits.draw(given, uniforms)
    log_p = given.double().log_softmax(dim=1)
    assert torch.equal(tokens[:-1], (log_p.exp().cumsum(dim=1) <= uniforms[:, None]).sum(dim=1)[:-1])
    assert log_prob.isfinite().all()
    assert_near(log_prob, log_p.gather(1, tokens[:, None])[:, 0], torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (200, 2.0)])
def test_paged_attention_over_scattered_slots(gpu, monkeypatch, dtype, window, softcap):
    monkeypatch.setattr(paged_attention, "MOST_SPLITS", 4)
    positions, table_rows = [0, 128, 700, 257], [2, 0, 3, 1]
    table = torch.randperm(4 * 704, generator=torch.Generator().manual_seed(0)).view(4, -1).to(gpu)
    pools = [normal(gpu, 4 * 704, 2, size, dtype=dtype) for size in (24, 16)]
    query, key, value = (normal(gpu, 4, *shape, dtype=dtype) for shape in [(6, 24), (2, 24), (2, 16)])
    expected_pools = [pool.clone() for pool in pools]
    for pool, new in zip(expected_pools, (key, value), strict=True):
        pool[table[table_rows, positions]] = new

    addresses, *rows = map(table.new_tensor, ([pool.data_ptr() for pool in pools], table_rows, positions))
    found = paged_attention.paged_attention(
        query, key, value, addresses, table.int(), *rows, 0.3, window, softcap
    )

    assert_close(pools, expected_pools, atol=0, rtol=0)
    for row, position in enumerate(positions):
        slots = table[table_rows[row], : position + 1][-(window or 0) :]
        keys, values = (pool[slots].double().repeat_interleave(3, dim=1) for pool in expected_pools)
        scores = 0.3 * torch.einsum("hd,khd->hk", query[row].double(), keys)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        assert_near(found[row], torch.einsum("hk,khd->hd", scores.softmax(dim=1), values), dtype)


def test_the_first_use_of_the_logit_kernels_catches_a_wrong_one(gpu, monkeypatch):
    check_logit_kernels(gpu)
    monkeypatch.setattr(logits, "logits_gradient", lambda given, *_: -given.softmax(dim=1))
    with pytest.raises(AssertionError):
        check_logit_kernels(gpu)
