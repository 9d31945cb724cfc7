"""Triton kernels for a GPU. Their modules import Triton, so import them only where `usable` says so."""

import os
from functools import cache

import torch

from rlhf.terminal import note


@cache
def usable(device: torch.device) -> bool:
    """Triton comes with torch's CUDA builds for Linux, and needs a C compiler at run time."""
    if device.type != "cuda":
        return False
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # It is the default, of which Triton 3.9 warns.
    try:
        check_logit_kernels(device)
    except Exception as error:  # Importing, compiling and launching each fail in their own way.
        note(f"The GPU kernels are not used, which is several times slower. Triton raised {error!r:.200}")
        return False
    return True


def check_logit_kernels(device: torch.device) -> None:
    """Raises if they differ from torch. The other kernels are in each model's start-up check."""
    from rlhf.kernels.logits import draw, log_total_and_entropy, logits_gradient

    logits = 3 * torch.randn(2, 4112, generator=torch.Generator().manual_seed(0)).to(device)
    tokens, log_prob = draw(logits, logits.new_tensor([0.3, 0.8]))
    by_row = torch.stack([*log_total_and_entropy(logits), torch.ones_like(log_prob), 0 * log_prob], dim=1)
    p, chosen = logits.softmax(dim=1), torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)
    torch.testing.assert_close(
        [log_prob.exp(), logits_gradient(logits, tokens, by_row, torch.float32)],
        [(p * chosen).sum(dim=1), chosen - p],
        atol=1e-5,
        rtol=1e-4,
    )
