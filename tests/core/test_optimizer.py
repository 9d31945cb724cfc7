import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlhf.core.optimizer import MAX_SKIPPED_IN_A_ROW, Optimizer
from rlhf.core.settings import OptimizerSettings
from rlhf.errors import TrainingDiverged


def make_weights(lr, dtype=torch.float32, **settings):
    parameter = nn.Parameter(torch.ones(2))
    weights = Optimizer([({"own": parameter}, lr)], OptimizerSettings(**settings), dtype)
    return parameter, weights


def test_updates_too_small_for_bf16_add_up_in_the_master_weights():
    parameter, weights = make_weights(1e-6, torch.bfloat16)
    for _ in range(100):
        parameter.sum().backward()
        weights.step()
    # With a constant gradient, Adam moves by its rate in each step.
    assert_close(weights.in_full_precision(parameter), torch.full((2,), 1 - 1e-4), atol=3e-6, rtol=0)
    assert parameter.dtype == torch.bfloat16 and parameter.tolist() == [1, 1]


def test_the_working_copy_follows_the_master():
    parameter, weights = make_weights(0.25, torch.bfloat16)
    parameter.sum().backward()
    weights.step()
    assert parameter.tolist() == [0.75, 0.75]


def test_gradients_add_up_in_fp32():
    parameter, weights = make_weights(0, torch.bfloat16)
    for scale in [256] + [1] * 8:  # In bf16, 256 + 1 is 256.
        (scale * parameter[0]).backward()
    assert weights.step() == 264


def test_each_group_is_clipped_on_its_own():
    large, small = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(1))
    weights = Optimizer(
        [({"large": large}, 1), ({"small": small}, 1)], OptimizerSettings(betas=(0, 0)), torch.float32
    )
    (large @ torch.tensor([30.0, 40.0]) + 0.5 * small[0]).backward()
    assert weights.step() == 50
    applied = [optimizer.means[0] for optimizer in weights.adams]
    assert_close(applied, [torch.tensor([0.6, 0.8]), torch.tensor([0.5])])


def test_a_nan_gradient_is_skipped_and_several_in_a_row_stop_the_run():
    parameter, weights = make_weights(0.25)

    def step(scale):
        (scale * parameter).sum().backward()
        return weights.step()

    assert [step(torch.nan) for _ in range(MAX_SKIPPED_IN_A_ROW - 1)] == [None] * (MAX_SKIPPED_IN_A_ROW - 1)
    step(0.5)
    assert_close(parameter.data, torch.full((2,), 0.75))
    for _ in range(MAX_SKIPPED_IN_A_ROW - 1):
        step(torch.inf)
    with pytest.raises(TrainingDiverged, match="in a row"):
        step(torch.nan)
    assert_close(parameter.data, torch.full((2,), 0.75))
