"""How much goes into one pass. These choices set time and memory, and never the result."""

from typing import Any

import torch
from transformers import PreTrainedModel

from rlhf.lm.packing import Ids

GIB = 2**30
MAX_DECODE_ROWS = 256
# A larger micro-batch would take more memory, and be no faster.
MOST_TOKENS = {"cpu": 2048, "cuda": 32768}
# Values that a layer keeps for the backward pass, for each token, in multiples of the model's width.
ACTIVATIONS_PER_WIDTH = 32


def cache_memory(device: torch.device) -> int:
    """Bytes for the decode cache."""
    return torch.cuda.get_device_properties(device).total_memory // 5 if device.type == "cuda" else 2 * GIB


def activation_bytes(config: Any, dtype: torch.dtype, recomputes: bool = False) -> int:
    """What one token keeps for the backward pass. A layer that `recomputes` keeps only its input."""
    config = config.get_text_config()
    layers = config.num_hidden_layers
    widths = layers + 2 * ACTIVATIONS_PER_WIDTH if recomputes else layers * ACTIVATIONS_PER_WIDTH
    return widths * config.hidden_size * dtype.itemsize


def token_budget(
    config: Any, dtype: torch.dtype, device: torch.device, models: int = 1, on_cpu: int = GIB
) -> int:
    """Tokens in a micro-batch that goes through this many models. On a CPU they get `on_cpu` bytes."""
    memory = cache_memory(device) if device.type == "cuda" else on_cpu
    return min(max(memory // (models * activation_bytes(config, dtype)), 384), MOST_TOKENS[device.type])


def cache_bytes(config: Any, dtype: torch.dtype) -> int:
    """What one token takes in the decode cache."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    return 2 * config.num_hidden_layers * kv_width * dtype.itemsize


def decode_waves(
    model: PreTrainedModel, prompts: list[Ids], new_tokens: int, share: float
) -> list[list[int]]:
    """Indices of `prompts`, longest first, in groups whose cache fits that share of its memory."""
    cells = int(share * cache_memory(model.device)) // cache_bytes(model.config, model.dtype)
    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    waves = []
    while waiting:
        count = min(max(cells // (len(prompts[waiting[0]]) + new_tokens), 1), MAX_DECODE_ROWS)
        waves.append(waiting[:count])
        waiting = waiting[count:]
    return waves
