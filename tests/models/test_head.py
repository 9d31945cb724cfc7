from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf.models.head import Head, OldPolicy, token_statistics


def random_inputs(rows=11, vocabulary=50, width=6):
    torch.manual_seed(0)
    shapes = [(rows, width), (vocabulary, width), (vocabulary,)]
    return *(torch.randn(shape, requires_grad=True) for shape in shapes), torch.randint(vocabulary, (rows,))


@pytest.mark.parametrize("kept_cells", [0, 400, 10**6])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("direction", ["new-old", "old-new"])
def test_each_statistic_and_gradient_matches_autograd_on_whole_logits(
    monkeypatch, kept_cells, softcap, direction
):
    monkeypatch.setattr("rlhf.models.head.CHUNK_CELLS", 150)
    monkeypatch.setattr("rlhf.models.head.KEPT_CELLS", kept_cells)
    *inputs, actions = states, weight, bias, _ = random_inputs()
    head = Head(weight, bias, scale=0.8, softcap=softcap, temperature=0.6)
    old = OldPolicy(replace(head.snapshot(), weight=torch.randn(50, 6)), torch.randn(11, 6), direction)

    def distribution(states, head):
        logits = 0.8 * (states @ head.weight.T + head.bias)
        return Categorical(logits=(softcap * torch.tanh(logits / softcap) if softcap else logits) / 0.6)

    pair = distribution(states, head), distribution(old.states, old.head)
    kl = kl_divergence(*(pair if direction == "new-old" else reversed(pair)))
    expected = pair[0].log_prob(actions), pair[0].entropy(), kl
    found = tuple(token_statistics(head, states, actions, entropy=True, old=old))
    assert_close(found, expected)
    for ours, theirs in zip(found, expected, strict=True):
        upstream = torch.randn(11)
        gradients = [
            torch.autograd.grad(side, inputs, upstream, retain_graph=True) for side in (ours, theirs)
        ]
        assert_close(*gradients, atol=1e-4, rtol=1e-4)


class LargestTensor(TorchDispatchMode):
    cells = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.cells = max(self.cells, result.numel())
        return result


@pytest.mark.parametrize("rows", [100, 1000])
def test_memory_has_no_term_in_actions_times_vocabulary(monkeypatch, rows):
    monkeypatch.setattr("rlhf.models.head.CHUNK_CELLS", 10_000)
    monkeypatch.setattr("rlhf.models.head.KEPT_CELLS", 40_000)
    states, weight, _, actions = random_inputs(rows, vocabulary=1000)
    old = OldPolicy(Head(weight).snapshot(), states.detach() + 1, "new-old")
    with LargestTensor() as largest:
        found = token_statistics(Head(weight), states, actions, entropy=True, old=old)
        assert len(found.kl.grad_fn.kept) == 2  # Of two tensors each.
        sum(found).sum().backward()
    assert largest.cells == 10_000


def test_bf16_weights_give_fp32_log_probabilities_even_with_a_large_offset():
    states, weight, _, actions = random_inputs(rows=200, vocabulary=500, width=16)
    # As in GPT-2: one large feature adds about −100 to every logit.
    states, weight = (states.detach() / 2).bfloat16(), (weight.detach() / 2).bfloat16()
    states[:, 0], weight[:, 0] = 100, -1
    exact = (states.double() @ weight.double().T).log_softmax(1)[range(200), actions]
    found = token_statistics(Head(weight), states, actions).log_prob
    assert found.dtype == torch.float32
    assert (found - exact).abs().max() < 0.01  # bf16 steps by 0.03 at these values, and by 0.5 at the offset.
