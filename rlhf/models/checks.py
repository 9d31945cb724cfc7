"""The start-up check: a fast path is used only where it gives the numbers of the plain forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from rlhf import kernels
from rlhf.core.token_budget import is_out_of_memory
from rlhf.errors import UserError
from rlhf.models.backbone import Backbone
from rlhf.models.fused_layers import fusable_layers, set_fused
from rlhf.models.language_model import LanguageModel
from rlhf.models.loading import widen
from rlhf.models.packing import Ids
from rlhf.terminal import note

IN_FP32 = 1e-3
# Two orders of summing differ by up to about 1% in bf16.
IN_BF16 = 0.03

# Families that tell attention about their sliding window, each with a test past the window's length.
TESTED_WINDOWS = {"gemma2", "gemma3_text", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe"}
WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
# Shared prefixes, a fork and unrelated rows.
_PROBES = [[3, 4, 5, 6, 7, 3, 5], [3, 4, 5, 7, 4], [6, 3], [5, 5, 4, 7, 6, 3]]
DECODED_IN_CHECK = 3


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@contextmanager
def in_fp32(model: PreTrainedModel) -> Iterator[None]:
    """The model computes in fp32, with no whole copy: a layer's matrix is widened whenever it is read."""
    head = model.get_output_embeddings()
    by_module = {
        module: own
        for module in model.modules()
        if module is not head and not isinstance(module, nn.Embedding)
        if (own := dict(module.named_parameters(recurse=False)))
        if any(tensor.ndim > 1 and tensor.dtype in (torch.bfloat16, torch.float16) for tensor in own.values())
    }
    matrices = {tensor for own in by_module.values() for tensor in own.values()}
    others = {tensor: tensor.data for tensor in model.parameters() if tensor not in matrices}
    widen(others)
    for module, own in by_module.items():
        for name in own:
            parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    try:
        yield
    finally:
        for module, own in by_module.items():
            for name in own:
                parametrize.remove_parametrizations(module, name, leave_parametrized=False)
        for tensor, data in others.items():
            tensor.data = data


def is_close(found: Tensor, expected: Tensor) -> bool:
    """For two computations of [rows, size] in fp32."""
    # Rows can share a large constant part, which would hide an error in the part that varies.
    return bool((found - expected).norm() <= IN_FP32 * (expected - expected.mean(dim=0)).norm())


def failure(agrees: Callable[[], bool]) -> str | None:
    """Why a fast path fails this check, if it does."""
    try:
        return None if agrees() else "its numbers differ"
    except Exception as error:  # Any model that the fast path does not suit may fail in its own way.
        if is_out_of_memory(error):
            raise
        return f"it raised {error!r:.160}"


def mismatch(fast: Callable[[], Tensor], expected: Tensor) -> str | None:
    return failure(lambda: is_close(fast(), expected))


def passes_check(name: str, fast: Callable[[], Tensor], expected: Tensor) -> bool:
    """For a fast path that exists only on a GPU, at its first use, which may be in bf16."""
    expected = expected.float()
    if reason := failure(lambda: bool((fast().float() - expected).norm() <= IN_BF16 * expected.norm())):
        note(f"{name} is not used: {reason}.")
    return reason is None


def probes_for(config: Any) -> list[Ids]:
    """Cut to fit even a toy model's vocabulary and length."""
    config = config.get_text_config()
    room = max((getattr(config, "max_position_embeddings", None) or 99) - DECODED_IN_CHECK, 3)
    return [[id_ % config.vocab_size for id_ in ids[:room]] for ids in _PROBES]


@torch.no_grad()
def choose_backbone_path(backbone: Backbone, longest: int) -> bool:
    """Pack if that gives the plain pass's states, and nothing about the model changes by `longest` tokens."""
    probes = probes_for(backbone.config)
    starts = [0] * len(probes)
    reason = _changes_with_length(backbone.config.get_text_config(), longest)
    if reason is None:
        expected = backbone(probes, starts)
        backbone.set_packed(True)
        reason = mismatch(lambda: backbone(probes, starts), expected)
    backbone.set_packed(reason is None)
    if reason is None and fusable_layers(backbone) and kernels.usable(backbone.device):
        set_fused(backbone, True)
        backbone.fused = report_fallback(
            backbone, "fused layers", mismatch(lambda: backbone(probes, starts), expected)
        )
        set_fused(backbone, backbone.fused)
    return report_fallback(backbone, "packing", reason)


@torch.no_grad()
def choose_paths(model: LanguageModel, longest: int) -> None:
    """Turn on the chunked head and packing, as far as each agrees with the plain pass."""
    backbone, probes = model.backbone, probes_for(model.backbone.config)
    starts = [0] * len(probes)
    expected = model.own_logits(probes, starts) / model.temperature
    # The first two probes share three tokens, whose logits must not depend on what follows them.
    if mismatch(lambda: expected[len(probes[0]) :][:3], expected[:3]):
        raise UserError(
            f"{backbone.config.name_or_path} looks at later tokens, so it is not a causal language model."
        )
    model.chunks_head = True
    reason = mismatch(lambda: model.head.logits(backbone(probes, starts)), expected)
    model.chunks_head = report_fallback(backbone, "the chunked head", reason)
    if model.chunks_head:
        choose_backbone_path(backbone, longest)


def _changes_with_length(config: Any, longest: int) -> str | None:
    """What a short probe cannot see."""
    kinds = set(getattr(config, "layer_types", None) or [])
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {min(other)} layers"
    windows = [getattr(config, key, None) for key in WINDOW_KEYS]
    if config.model_type not in TESTED_WINDOWS and any(size and size < longest for size in windows):
        return "its sliding window is shorter than the texts"
    given = getattr(config, "rope_parameters", None) or {}
    for rope in [given, *(value for value in given.values() if isinstance(value, dict))]:
        if rope.get("rope_type") in ("dynamic", "longrope"):
            threshold = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            if longest > threshold:
                return "its position scaling changes with length"
    return None


def report_fallback(backbone: Backbone, fast_path: str, reason: str | None) -> bool:
    """Returns whether the fast path is used."""
    if reason is not None:
        note(f"{backbone.config.model_type} takes the plain path in place of {fast_path}: {reason}.")
    return reason is None
