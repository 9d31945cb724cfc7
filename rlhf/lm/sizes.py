"""How much goes into one pass. These choices set time and memory, and never the result."""

import torch
from transformers import PreTrainedModel

from rlhf.lm.packing import Ids

GIB = 2**30
MAX_DECODE_ROWS = 256
# Values that a layer keeps for the backward pass, for each token, in multiples of the model's width.
ACTIVATIONS_PER_WIDTH = 32


def _working_memory(device: torch.device) -> int:
    """Bytes for one micro-batch's activations, or for the decode cache."""
    return torch.cuda.get_device_properties(device).total_memory // 5 if device.type == "cuda" else 2 * GIB


def token_budget(model: PreTrainedModel) -> int:
    """Tokens in a micro-batch."""
    config = model.config.get_text_config()
    per_token = config.num_hidden_layers * config.hidden_size * ACTIVATIONS_PER_WIDTH * model.dtype.itemsize
    return min(max(_working_memory(model.device) // per_token, 512), 32768)


def decode_waves(model: PreTrainedModel, prompts: list[Ids], new_tokens: int) -> list[list[int]]:
    """Indices of `prompts`, longest first, in groups whose cache fits in memory."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    item_size = 4 if model.device.type == "cpu" else model.dtype.itemsize
    cells = _working_memory(model.device) // (2 * config.num_hidden_layers * kv_width * item_size)

    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    waves = []
    while waiting:
        count = min(max(cells // (len(prompts[waiting[0]]) + new_tokens), 1), MAX_DECODE_ROWS)
        waves.append(waiting[:count])
        waiting = waiting[count:]
    return waves
