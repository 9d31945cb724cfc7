"""What a run will need, from its models' configs alone. docs/scaling.md has the formula, and measurements."""

import math

import psutil
import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

from rlhf.core.distributed import gather
from rlhf.errors import UserError
from rlhf.lm.chunked import CHUNK_CELLS, KEPT_CELLS
from rlhf.lm.hardware import compute_dtype, default_device
from rlhf.lm.layers import freeze_lower_layers
from rlhf.lm.loading import load_config, load_shapes
from rlhf.lm.lora import adapter_size
from rlhf.lm.sizes import GIB, activation_bytes, cache_bytes, cache_memory, token_budget
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, RewardRecipe
from rlhf.recipe.supervised import DpoRecipe, SupervisedRecipe
from rlhf.reward.view import model_in
from rlhf.runs.group import launcher_asks_for_fsdp, local_processes
from rlhf.tasks.failures import TO_SAVE_MEMORY
from rlhf.terminal import note

# Python, torch and transformers or, on a GPU, its context.
LIBRARIES = GIB // 2
# The share of the memory that a run may plan to use.
USABLE = 0.9


def recipe_dtype(recipe: LanguageRecipe, device: torch.device) -> torch.dtype:
    model_type = load_config(recipe.model).model_type
    # GPT-2's logits are too large for bf16, and only our own head takes their offset out.
    if recipe.precision == "auto" and model_type == "gpt2" and isinstance(recipe, SupervisedRecipe):
        return torch.float32
    return compute_dtype(recipe.precision, device, model_type)


class Footprint:
    """`size`, `trained` and `frozen` count weights: the saved model's, and those of all the run's models."""

    def __init__(self, recipe: LanguageRecipe, longest: int, uses_critic: bool = False) -> None:
        """`longest` is in tokens."""
        self.recipe, self.longest, self.device = recipe, longest, default_device()
        model = load_shapes(
            AutoModel if isinstance(recipe, RewardRecipe) else AutoModelForCausalLM, recipe.model
        )
        self.config, self.size = model.config, _count(model)
        self.dtype = recipe_dtype(recipe, self.device)
        freeze_lower_layers(model.base_model, recipe.freeze)
        learning = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.trained = adapter_size(model, recipe.lora) if recipe.lora else learning
        self.frozen = self.size - (0 if recipe.lora else learning)
        self._shared = 0
        """Frozen weights that whole models have in common, and sharded ones each have their own of."""
        self._trunks, self._table = 1, _count(model.get_input_embeddings())
        if isinstance(recipe, DpoRecipe) or (
            isinstance(recipe, PolicyRecipe) and recipe.reference_kl.coefficient
        ):
            self._shared, self.frozen = self.frozen, self.size
        if isinstance(recipe, PolicyRecipe):
            self._add_policy_models(recipe, uses_critic, _count(model.base_model))

    def _add_policy_models(self, recipe: PolicyRecipe, uses_critic: bool, trunk: int) -> None:
        if uses_critic and recipe.critic == "separate":
            self._trunks = 2
            self.trained += self.trained if recipe.lora else trunk
            if recipe.lora and recipe.critic_init == "policy":
                self._shared += trunk
            elif recipe.lora:
                self.frozen += trunk
        scorers = recipe.scorer_models
        self.frozen += sum(_count(load_shapes(AutoModel, model_in(name))) for name in scorers)

    @property
    def token_budget(self) -> int:
        """The recipe's, or else what fills the working memory. A separate critic's activations count too."""
        # Each micro-batch adds to every gradient, which on a CPU costs as much as 250 tokens.
        on_cpu = 2 * GIB if isinstance(self.recipe, PolicyRecipe) and not self.recipe.lora else GIB
        return self.recipe.token_budget or token_budget(
            self.config, self.dtype, self.device, self._trunks, on_cpu
        )

    def state(self, processes: int, sharded: bool) -> int:
        """Bytes on each process for weights, gradients and the optimiser."""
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
        at_once = self._trunks if sharded else 1
        need = at_once * tokens * activation_bytes(self.config, self.dtype, recipe.activation_checkpointing)
        if isinstance(recipe, PolicyRecipe):
            actions = min(tokens, rows * recipe.generation.max_new_tokens)
            cells = actions * self.config.get_text_config().vocab_size
            need += 4 * (min(cells, KEPT_CELLS) + 3 * min(cells, CHUNK_CELLS))
        return int(need)

    def sampling(self, processes: int, sharded: bool) -> int:
        """Bytes for the decode cache, a gathered copy of the policy and, on a CPU, a prepacked one."""
        if not isinstance(self.recipe, PolicyRecipe):
            return 0
        tokens = math.ceil(self.recipe.batch_size / processes) * self.longest
        cache = min(tokens * cache_bytes(self.config, self.dtype), cache_memory(self.device))
        return cache + (sharded + (self.device.type == "cpu")) * self.size * self.dtype.itemsize

    def loading(self) -> int:
        """Bytes of main memory on each process, where models are whole and in fp32 until they are placed."""
        return 4 * self.size * self._trunks + self.dtype.itemsize * self.size

    def peak(self, processes: int, sharded: bool) -> int:
        """Bytes on each process."""
        # FSDP2 reduces the embeddings and the head in one piece, through several whole buffers.
        working = max(
            self.training(processes, sharded) + sharded * 16 * self._table, self.sampling(processes, sharded)
        )
        on_the_way = self.loading() if self.device.type == "cpu" else 0
        return LIBRARIES + max(self.state(processes, sharded) + working, on_the_way)


def capacity(device: torch.device, sharers: int) -> int:
    """Bytes for one of the `sharers` processes on this machine."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // sharers


def wants_sharding(footprint: Footprint, processes: int, room: int) -> bool:
    """Refuses a policy that cannot be gathered."""
    mode = "fsdp" if launcher_asks_for_fsdp() else footprint.recipe.sharding
    is_tight = footprint.peak(processes, sharded=False) > USABLE * room
    sharded = processes > 1 and (mode == "fsdp" or (mode == "auto" and is_tight))
    state, whole = footprint.state(processes, sharded), footprint.size * footprint.dtype.itemsize
    if sharded and isinstance(footprint.recipe, PolicyRecipe) and state + whole > room:
        raise UserError(
            f"Sampling gathers the whole policy, {whole / GIB:.1f} GiB, on each process. With "
            f"{state / GIB:.1f} GiB of shards, that is past its {room / GIB:.1f} GiB. Use more processes, "
            "lora, or a smaller model."
        )
    return sharded


def choose_sharding(footprint: Footprint, processes: int) -> bool:
    """The same on all processes. It warns of a run that may not fit."""
    room = min(gather([capacity(footprint.device, local_processes())]))
    sharded = wants_sharding(footprint, processes, room)
    if (need := footprint.peak(processes, sharded)) > room:
        note(f"This run may need {need / GIB:.1f} GiB a process, and has {room / GIB:.1f}. {TO_SAVE_MEMORY}")
    if footprint.recipe.sharding == "fsdp" and not sharded:
        note("With one process there is nothing to shard.")
    return sharded


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
