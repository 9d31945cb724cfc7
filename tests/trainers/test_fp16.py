"""fp16 with dynamic loss scaling, and which cards get it."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import rlhf
from rlhf.core.optimizer import MAX_SKIPPED_IN_A_ROW, LossScale, Optimizer
from rlhf.core.settings import OptimizerSettings
from rlhf.errors import TrainingDiverged
from rlhf.models import hardware
from tests import tiny


def make_optimizer(**settings):
    parameter = nn.Parameter(torch.ones(2))
    settings = OptimizerSettings(betas=(0, 0), **settings)
    return parameter, Optimizer(
        [({"own": parameter}, 0.25)], settings, torch.float16, hardware.default_device()
    )


@pytest.mark.parametrize(("size", "applied"), [(1e-9, [3e-9, 4e-9]), (1e4, [0.6, 0.8])])
def test_adam_gets_the_true_clipped_gradient_of_a_size_that_fp16_cannot_scale_once(size, applied):
    parameter, optimizer = make_optimizer()
    slope = parameter.new_tensor([3, 4], dtype=torch.float32) * size
    _, norm = optimizer.update(lambda: optimizer.backward(parameter.float() @ slope))
    assert norm == pytest.approx(5 * size, rel=1e-3)
    assert optimizer.adams[0].means[0].tolist() == pytest.approx(applied, rel=1e-3)
    assert optimizer.loss_scale.factor == (LossScale.FIRST if size < 1 else 1)


def test_the_scale_grows_back_and_a_nan_at_every_scale_is_still_divergence(monkeypatch):
    monkeypatch.setattr(LossScale, "GROWTH_INTERVAL", 2)
    parameter, optimizer = make_optimizer()
    for _ in range(4):
        optimizer.update(lambda: optimizer.backward(parameter.float().sum() / 100))
    with pytest.raises(TrainingDiverged):
        for _ in range(MAX_SKIPPED_IN_A_ROW):
            assert optimizer.update(lambda: optimizer.backward(torch.nan * parameter.sum())) == (None, None)
            assert optimizer.loss_scale.factor == 4 * LossScale.FIRST


@pytest.mark.parametrize("task", ["policy", "reward", "sft", "dpo"])
def test_a_forced_overflow_loses_no_update_and_the_gradient_is_that_of_fp32(
    policy_recipe, reward_recipe, task
):
    recipe = (
        policy_recipe | {"algorithm": {"epochs": 1}} if task == "policy" else reward_recipe | {"task": task}
    )
    expected, trainer = rlhf.trainer(recipe), rlhf.trainer(recipe, precision="fp16")
    trainer.optimizer.loss_scale.factor = 2.0**40
    if task == "policy":  # Rounding could change a sample.
        rollout, _ = expected.collector.collect(list(expected.prompts.train), [0])
        rollout.log_prob = None
        for own in (expected, trainer):
            own.collector.annotate = lambda _: rollout[torch.arange(5, device=rollout.indices.device)]
            own._record = lambda *_: {"reference_kl": 0.0}
    line = trainer.step()
    assert line["grad_norm"] == pytest.approx(expected.step()["grad_norm"], rel=0.02)
    assert 1 < line["loss_scale"] < 2**20 and not line.get("skipped_updates")


def test_it_learns_and_the_scale_is_in_the_checkpoint(policy_recipe, monkeypatch):
    changes = {"optimizer.lr": 3e-3, "rewards.0.function": tiny.vowel_share, "batch_size": 24}
    run = rlhf.train(policy_recipe, changes, precision="fp16", steps=20)
    assert run.metrics[0]["reward"] < 0.25 and run.metrics[-1]["reward"] > 0.5
    monkeypatch.setattr(LossScale, "FIRST", 1.0)
    assert rlhf.train(policy_recipe, changes, precision="fp16", steps=21).metrics[-1]["loss_scale"] > 1


def test_auto_resumes_on_hardware_with_another_precision(policy_recipe, monkeypatch):
    for steps, dtype in enumerate([torch.float32, torch.float16, torch.float32], start=1):
        monkeypatch.setattr("rlhf.models.memory.compute_dtype", lambda *_, dtype=dtype: dtype)
        run = rlhf.train(policy_recipe, precision="auto", steps=steps)
    assert ["loss_scale" in line for line in run.metrics] == [False, True, False]


def test_auto_is_fp16_on_a_gpu_without_bf16_unless_the_family_overflows(monkeypatch):
    monkeypatch.setattr(hardware, "_has_bf16", lambda _: False)
    cases = [("cuda", "llama"), ("cuda", "gemma3_text"), ("cpu", "llama")]
    found = [hardware.compute_dtype("auto", torch.device(device), family) for device, family in cases]
    assert found == [torch.float16, torch.float32, torch.float32]


@pytest.mark.parametrize(
    ("card", "last", "runs"),
    [
        ((6, 0), "compute_90", False),
        ((8, 9), "sm_90a", True),
        ((12, 0), "sm_100", False),
        ((12, 0), "compute_90", True),
    ],
)
def test_a_card_that_torch_was_not_built_for_is_named(monkeypatch, card, last, runs):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", last])
    with nullcontext() if runs else pytest.raises(rlhf.UserError, match="no kernels for the Card"):
        hardware._check_supported.__wrapped__(torch.device("cuda"))
