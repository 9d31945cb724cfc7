"""The code that only a GPU takes, on a CPU under a GPU's rules."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

pytest.importorskip("triton")

import rlhf
from rlhf import kernels
from rlhf.models import attention, placement, varlen_attention
from rlhf.rollouts import engine, paged_cache
from rlhf.rollouts.sampler import Request
from tests import tiny
from tests.fake_gpu import CUDA, fake_gpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests then use the real one")


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(kernels, "usable", lambda device: device.type == "cuda")
    monkeypatch.setattr(engine, "Graphs", lambda: None)
    monkeypatch.setattr(varlen_attention, "_WORKS", {})
    monkeypatch.setattr(attention, "sdpa_kernel", lambda _: nullcontext())
    # torch's modes hold for one thread, and the interpreter runs a kernel's programs one by one.
    monkeypatch.setattr(placement, "ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(map=map)))
    monkeypatch.setattr(paged_cache, "BATCH_SIZES", (1, 2, 4))
    monkeypatch.setattr("rlhf.kernels.paged_attention.MOST_SPLITS", 1)
    return lambda: fake_gpu(monkeypatch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    changes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny.save_model(tmp_path_factory.mktemp("model"), "llama", **changes)


@pytest.fixture
def recipes(policy_recipe, reward_recipe, model):
    small = {"model": model, "steps": 1, "batch_size": 2, "optimizer": {"lr": 1e-3, "eps": 1e-4}}
    policy = policy_recipe | small | {"generation": {"max_new_tokens": 3}}
    policy["data"] = policy["data"] | {"max_eval_rows": 1}
    pairs = reward_recipe | small
    pairs["data"] = pairs["data"] | {"max_eval_rows": 2}
    return {
        "ppo": policy,
        "ppo-penalty": policy | {"algorithm": {"name": "ppo-penalty"}, "critic": "separate", "lora": {}},
        "grpo": policy | {"algorithm": {"name": "grpo", "group_size": 2}},
        "reward": pairs,
        "dpo": pairs | {"task": "dpo"},
        "sft": pairs | {"task": "sft"},
    }


@pytest.mark.parametrize("name", ["ppo", "ppo-penalty", "grpo", "reward", "dpo", "sft"])
def test_a_run_mixes_no_devices_and_reaches_the_weights_of_a_cpu(card, recipes, tmp_path, capsys, name):
    expected = rlhf.train(recipes[name], output=tmp_path / "cpu")
    with card():
        found = rlhf.train(recipes[name], output=tmp_path / "gpu")
    printed = capsys.readouterr().err
    assert "on a fake GPU" in printed and "plain path" not in printed
    assert_close(
        *(load_file(run.model / "model.safetensors") for run in (found, expected)), atol=3e-5, rtol=0
    )


def test_in_fp16_the_sampler_and_the_learner_agree_with_a_cpu(card, recipes, monkeypatch):
    monkeypatch.setattr("rlhf.models.head.CHUNK_SHARE", 2**-22)
    monkeypatch.setattr(
        varlen_attention.VarlenAttention, "by_kernel", lambda self, *given: self._padded(*given)
    )
    recipe = recipes["ppo"]
    expected = rlhf.trainer(recipe).step()
    with card():
        trainer = rlhf.trainer(recipe, precision="auto")
        found = trainer.step()
    assert trainer.dtype == torch.float16
    for name in ("reward", "entropy", "grad_norm"):
        assert found[name] == pytest.approx(expected[name], rel=0.02)


def test_a_decode_step_never_waits_and_an_interval_waits_five_times(card, recipes):
    with card() as operations:
        sampler, waits = rlhf.trainer(recipes["grpo"]).sampler, []
        sampler.generate([Request([5], 1, [0])])
        sampler.paged_cache.interval = 2
        for limit in (2, 3, 5):
            before = operations.waits
            sampler.generate([Request(list(range(5, 15)), limit, [0])])
            waits.append(operations.waits - before)
    assert (waits[1] - waits[0], waits[2] - waits[1]) == (0, 5)


def test_a_micro_batch_of_dpo_waits_at_most_34_times_in_its_two_passes(card, recipes):
    with card() as operations:
        waits = []
        for budget in (2048, 1):
            trainer = rlhf.trainer(recipes["dpo"], token_budget=budget)
            before = operations.waits
            trainer.step()
            waits.append(operations.waits - before)
    assert waits[1] - waits[0] <= 34


def test_a_planted_mistake_and_a_planted_wait_are_caught(card):
    with card() as operations:
        ones = torch.ones(3, device=CUDA)
        with pytest.raises(RuntimeError, match="both cuda and cpu"):
            ones + torch.ones(3)
        assert operations.waits == 0
        assert (2 * ones).sum() == 6
        assert operations.waits == 1
