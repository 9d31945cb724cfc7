"""Memory planning, from configs alone: micro-batch and cache sizes, a run's peak, and whether to shard."""

import math
from typing import Any

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from rlhf.core.token_budget import TO_SAVE_MEMORY
from rlhf.errors import UserError
from rlhf.models.backbone import freeze_lower_layers
from rlhf.models.hardware import compute_dtype, default_device
from rlhf.models.head import CHUNK_CELLS, KEPT_CELLS
from rlhf.models.loading import load_shapes
from rlhf.models.lora import adapter_size
from rlhf.models.multimodal import freeze_towers, text_backbone
from rlhf.models.packing import Ids
from rlhf.models.quantization import is_stored_in_4bit
from rlhf.parallel.collectives import gather
from rlhf.parallel.process_group import launcher_asks_for_fsdp, local_processes
from rlhf.recipe.paths import model_in
from rlhf.recipe.schema import DpoRecipe, LanguageRecipe, PolicyRecipe, RewardRecipe
from rlhf.terminal import note

GIB = 2**30
MAX_DECODE_ROWS = 256
# A larger micro-batch would take more memory, and be no faster.
MOST_TOKENS = {"cpu": 2048, "cuda": 32768}
# Values that a layer keeps for the backward pass, for each token, in multiples of the model's width.
ACTIVATIONS_PER_WIDTH = 32

# Python, torch and transformers or, on a GPU, its context.
LIBRARIES = GIB // 2
# The share of the memory that a run may plan to use.
USABLE = 0.9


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


def decode_batches(
    model: PreTrainedModel, prompts: list[Ids], new_tokens: int, share: float
) -> list[list[int]]:
    """Indices of `prompts`, longest first, in groups whose cache fits that share of its memory."""
    tokens = int(share * cache_memory(model.device)) // cache_bytes(model.config, model.dtype)
    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    batches = []
    while waiting:
        count = min(max(tokens // (len(prompts[waiting[0]]) + new_tokens), 1), MAX_DECODE_ROWS)
        batches.append(waiting[:count])
        waiting = waiting[count:]
    return batches


class MemoryEstimate:
    """What a run will need. `size` counts the saved model's weights; `trained` and `frozen`, all models'."""

    def __init__(self, recipe: LanguageRecipe, longest: int, uses_critic: bool = False) -> None:
        """`longest` is in tokens."""
        self.recipe, self.longest, self.device = recipe, longest, default_device()
        model = load_shapes(recipe.model, with_lm_head=not isinstance(recipe, RewardRecipe))
        self.config, self.size = model.config, _count(model)
        self.dtype = compute_dtype(recipe.precision, self.device, self.config.model_type)
        freeze_towers(model)
        freeze_lower_layers(text_backbone(model), recipe.freeze)
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.trained = adapter_size(model, recipe.lora) if recipe.lora else trainable
        self.frozen = self.size - (0 if recipe.lora else trainable)
        self._shared = 0
        """Frozen weights that whole models have in common, and sharded ones each have a copy of."""
        self._backbones, self._table = 1, _count(model.get_input_embeddings())
        if isinstance(recipe, DpoRecipe) or (
            isinstance(recipe, PolicyRecipe) and recipe.reference_kl.coefficient
        ):
            self._shared, self.frozen = self.frozen, self.size
        if isinstance(recipe, PolicyRecipe):
            self._add_policy_models(recipe, uses_critic, _count(model.base_model))

    def _add_policy_models(self, recipe: PolicyRecipe, uses_critic: bool, backbone: int) -> None:
        if uses_critic and recipe.critic == "separate":
            self._backbones = 2
            self.trained += self.trained if recipe.lora else backbone
            if recipe.lora and recipe.critic_init == "policy":
                self._shared += backbone
            elif recipe.lora:
                self.frozen += backbone
        scorers = recipe.scorer_models
        self.frozen += sum(_count(load_shapes(model_in(name), with_lm_head=False)) for name in scorers)

    @property
    def token_budget(self) -> int:
        """The recipe's, or else what fills the working memory. A separate critic's activations count too."""
        # Each micro-batch adds to every gradient, which on a CPU costs as much as 250 tokens.
        on_cpu = GIB if isinstance(self.recipe, RewardRecipe) or self.recipe.lora else 2 * GIB
        return self.recipe.token_budget or token_budget(
            self.config, self.dtype, self.device, self._backbones, on_cpu
        )

    def state(self, processes: int, sharded: bool) -> int:
        """Bytes on each process for weights, gradients and the optimizer."""
        item = self.dtype.itemsize
        if sharded:
            return (16 * self.trained + item * (self.frozen + self._shared)) // processes
        return (16 + item % 4) * self.trained + item * self.frozen

    def training(self, processes: int, sharded: bool) -> int:
        """Bytes for one micro-batch."""
        recipe, rows = self.recipe, math.ceil(self.recipe.batch_size / processes)
        budget = self.token_budget
        texts = 2 if isinstance(recipe, RewardRecipe | DpoRecipe) else 1
        tokens = texts * self.longest * min(rows, max(budget / (texts * self.longest), 1))
        at_once = self._backbones if sharded else 1
        need = at_once * tokens * activation_bytes(self.config, self.dtype, recipe.activation_checkpointing)
        if not isinstance(recipe, RewardRecipe):
            longest = recipe.generation.max_new_tokens if isinstance(recipe, PolicyRecipe) else self.longest
            actions = min(tokens, texts * rows * longest)
            logits = actions * self.config.get_text_config().vocab_size
            need += 4 * (min(logits, KEPT_CELLS) + 3 * min(logits, CHUNK_CELLS))
        return int(need)

    def sampling(self, processes: int, sharded: bool) -> int:
        """Bytes for the decode cache, a gathered copy of the policy and, on a CPU, a prepacked one."""
        if not isinstance(self.recipe, PolicyRecipe):
            return 0
        tokens = math.ceil(self.recipe.batch_size / processes) * self.longest
        cache = min(tokens * cache_bytes(self.config, self.dtype), cache_memory(self.device))
        return cache + (sharded + (self.device.type == "cpu")) * self.size * self.dtype.itemsize

    def loading(self) -> int:
        """Bytes of main memory on each process, where models are at first whole and in fp32."""
        return 4 * self.size * self._backbones + self.dtype.itemsize * self.size

    def peak(self, processes: int, sharded: bool) -> int:
        """Bytes on each process."""
        # FSDP2 reduces the embeddings and the head in one piece, through several whole buffers.
        working = max(
            self.training(processes, sharded) + sharded * 16 * self._table, self.sampling(processes, sharded)
        )
        loading = self.loading() if self.device.type == "cpu" else 0
        return LIBRARIES + max(self.state(processes, sharded) + working, loading)


def capacity(device: torch.device, processes: int) -> int:
    """Bytes for one of the `processes` processes on this machine."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // processes


def wants_sharding(estimate: MemoryEstimate, processes: int, limit: int) -> bool:
    """Refuses a policy that cannot be gathered."""
    mode = "fsdp" if launcher_asks_for_fsdp() else estimate.recipe.sharding
    if estimate.recipe.quantization or is_stored_in_4bit(estimate.config):
        return False
    is_tight = estimate.peak(processes, sharded=False) > USABLE * limit
    sharded = processes > 1 and (mode == "fsdp" or (mode == "auto" and is_tight))
    state, whole = (
        estimate.state(processes, sharded),
        estimate.size * estimate.dtype.itemsize,
    )
    if sharded and isinstance(estimate.recipe, PolicyRecipe) and state + whole > limit:
        raise UserError(
            f"Sampling gathers the whole policy, {whole / GIB:.1f} GiB, on each process. With "
            f"{state / GIB:.1f} GiB of shards, that is past its {limit / GIB:.1f} GiB. Use more processes, "
            "lora, or a smaller model."
        )
    return sharded


def choose_sharding(estimate: MemoryEstimate, processes: int) -> bool:
    """The same on all processes. It warns of a run that may not fit."""
    limit = min(gather([capacity(estimate.device, local_processes())]))
    sharded = wants_sharding(estimate, processes, limit)
    if (need := estimate.peak(processes, sharded)) > limit:
        note(f"This run may need {need / GIB:.1f} GiB a process, and has {limit / GIB:.1f}. {TO_SAVE_MEMORY}")
    if estimate.recipe.sharding == "fsdp" and not sharded:
        note("With one process there is nothing to shard.")
    return sharded


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
