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
        from rlhf.kernels.logits import log_total_and_entropy

        log_total_and_entropy(torch.zeros(1, 16, device=device))
    except Exception as error:  # Importing, compiling and launching each fail in their own way.
        note(f"The GPU kernels are not used, which is several times slower. Triton raised {error!r:.200}")
        return False
    return True
