"""The device, and the arithmetic that is fast on it."""

import ctypes
import os
import platform
import re
from functools import cache

import torch

from rlhf.errors import UserError
from rlhf.recipe.schema import Precision

# Rounding moves Pythia's log-probabilities by 0.3 nats a token, six times as much as GPT-2's or SmolLM2's.
TOO_ROUGH_IN_BF16 = {"gpt_neox"}
# Their hidden states pass 65,504.
OVERFLOW_IN_FP16 = {"gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "mt5", "t5"}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    _check_supported(device)
    return device


@cache
def _check_supported(device: torch.device) -> None:
    """Or else the first kernel would fail with "no kernel image is available"."""
    major, minor = torch.cuda.get_device_capability(device)
    names = torch.cuda.get_arch_list()
    built = [found.groups() for name in names if (found := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    # A binary runs on later cards of its generation, and PTX on all later cards. ROCm names neither.
    if built and not any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    ):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(sm_{major}{minor}), only for {', '.join(names)}. Install a build for this card from "
            "pytorch.org, or set CUDA_VISIBLE_DEVICES to nothing to use the CPU."
        )


def gpu_memory(device: torch.device) -> int:
    """Bytes that this process may use: the card's, or the share of them that torch's allocator is held to."""
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))


def compute_dtype(precision: Precision, device: torch.device, model_type: str = "") -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    dtype = torch.bfloat16 if _has_bf16(device) else torch.float16 if device.type == "cuda" else torch.float32
    return dtype if bears(model_type, dtype) else torch.float32


def bears(model_type: str, dtype: torch.dtype) -> bool:
    """Whether a family's numbers hold in this precision."""
    return model_type not in {torch.bfloat16: TOO_ROUGH_IN_BF16, torch.float16: OVERFLOW_IN_FP16}.get(
        dtype, ()
    )


def _has_bf16(device: torch.device) -> bool:
    """In hardware: emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def reuse_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system: faulting them in again slows every step."""
    # oneDNN keeps a kernel for each shape that it meets. A thousand of them leave the heap full of holes.
    for key in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(key, "128")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_large_blocks() -> None:
    """For sharded or 4-bit models, whose many buffers would leave a heap full of holes. It costs time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 65536)
        mallopt(_M_MMAP_THRESHOLD, 2**22)


def release_freed_memory() -> None:
    """Between loading, training and saving, each of which would reuse little of what the last has freed."""
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
