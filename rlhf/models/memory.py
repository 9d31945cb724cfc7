"""Memory planning, from configs alone: a run's peak, and the micro-batch, cache and sharding that fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.backbone import freeze_lower_layers, layers_of
from rlhf.models.hardware import bears, compute_dtype, default_device, gpu_memory
from rlhf.models.head import working_bytes
from rlhf.models.loading import load_shapes
from rlhf.models.lora import adapter_size
from rlhf.models.multimodal import freeze_towers, text_backbone
from rlhf.models.packing import Ids
from rlhf.models.quantization import BYTES_PER_WEIGHT, is_stored_in_4bit, quantizable
from rlhf.models.saving import SHARD_BYTES
from rlhf.parallel.collectives import gather
from rlhf.parallel.process_group import launcher_asks_for_fsdp, local_processes
from rlhf.recipe.paths import model_in
from rlhf.recipe.schema import DpoRecipe, LanguageRecipe, LoraSettings, PolicyRecipe, RewardRecipe
from rlhf.terminal import note

GIB = 2**30
MAX_DECODE_ROWS = 256
# A larger micro-batch would take more memory, and be no faster.
MOST_TOKENS = {"cpu": 2048, "cuda": 32768}
# With a smaller one, a GPU would lose more time between kernels than activation checkpointing costs.
EFFICIENT_TOKENS = 1024
TOKEN_STEP = 128
# On a CPU, the values that a layer keeps for the backward pass, for each token, in multiples of its width.
ACTIVATIONS_PER_WIDTH = 32
# On a GPU, these families' layers keep less, through fused kernels.
FUSED_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}

# Python, torch and transformers or, on a GPU, its context.
LIBRARIES = GIB // 2
# In main memory, beside a GPU.
CUDA_LIBRARIES = 2 * GIB
# The share of the memory that a run may plan to use. The rest is for the allocator's holes.
USABLE = 0.9
# A sharded pass cannot be tried again, so it plans for this share of the room that is left.
SHARDED_SHARE = 0.7
# The share of a GPU's free memory that the KV cache may take. The rest is for prefill and logits.
CACHE_SHARE = 0.7
CPU_CACHE = 2 * GIB
_LORA, _QUANTIZED = "lora: {rank: 16}", "quantization: 4bit"


def cache_memory(device: torch.device) -> int:
    """Bytes for the KV cache: on a GPU, most of those that are free now."""
    if device.type != "cuda":
        return CPU_CACHE
    # What torch has reserved is ours, and what other programs hold is not.
    ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free = min(ours, gpu_memory(device)) - torch.cuda.memory_allocated(device)
    return int(CACHE_SHARE * max(free, 0))


def _head_sizes(config: Any) -> tuple[int, int]:
    """The widths of a layer's queries, and of its keys."""
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * head_size, (getattr(config, "num_key_value_heads", None) or heads) * head_size


def layer_bytes(config: Any, dtype: torch.dtype, device: torch.device) -> int:
    """What one layer keeps of one token for the backward pass."""
    config = config.get_text_config()
    width = config.hidden_size
    if device.type == "cpu":
        return ACTIVATIONS_PER_WIDTH * width * dtype.itemsize
    (queries, keys), inner = _head_sizes(config), getattr(config, "intermediate_size", None) or 4 * width
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * ((getattr(config, "moe_intermediate_size", None) or inner) + width)
    inner = inner if isinstance(inner, int) else max(inner)
    if config.model_type in FUSED_FAMILIES:
        return (4 * width + 2 * queries + 4 * keys + 3 * inner) * dtype.itemsize
    return (10 * width + 4 * queries + 4 * keys + 5 * inner) * dtype.itemsize


def activation_bytes(config: Any, dtype: torch.dtype, device: torch.device, recomputes: bool = False) -> int:
    """What one token needs in a training pass. A layer that `recomputes` keeps only its input."""
    text, layer = config.get_text_config(), layer_bytes(config, dtype, device)
    if recomputes:
        return text.num_hidden_layers * text.hidden_size * dtype.itemsize + 2 * layer
    return (text.num_hidden_layers + (device.type == "cuda")) * layer


def token_budget(config: Any, dtype: torch.dtype, device: torch.device, memory: int | None = None) -> int:
    """Tokens in a micro-batch of a frozen model or, on a CPU, of one that is trained in `memory` bytes.

    On a GPU, `memory` is the card's.
    """
    if device.type == "cuda":
        tokens = (memory or gpu_memory(device)) // 16 // layer_bytes(config, dtype, device)
    else:
        tokens = (memory or GIB) // activation_bytes(config, dtype, device)
    return min(max(tokens, 384), MOST_TOKENS[device.type])


def cache_bytes(config: Any, dtype: torch.dtype) -> int:
    """What one token takes in the decode cache."""
    config = config.get_text_config()
    return 2 * config.num_hidden_layers * _head_sizes(config)[1] * dtype.itemsize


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


@dataclass(frozen=True)
class Plan:
    """How a run uses the memory of each process."""

    sharded: bool
    recomputes: bool
    token_budget: int
    peak: int


class MemoryEstimate:
    """What a run will need. `size` counts the saved model's weights; `trained` and `frozen`, all models'."""

    def __init__(
        self, recipe: LanguageRecipe, longest: int, uses_critic: bool = False, gpu: int | None = None
    ) -> None:
        """`longest` is in tokens. With `gpu`, it is for a card of so many bytes, in place of this machine."""
        self.recipe, self.longest, self._uses_critic, self._gpu = recipe, longest, uses_critic, gpu
        self.device = torch.device("cuda") if gpu else default_device()
        self.limit = gpu or capacity(self.device, recipe.processes or local_processes())
        """Bytes that each process has."""
        model = load_shapes(recipe.model, with_lm_head=not isinstance(recipe, RewardRecipe))
        self.config, self.size = model.config, _count(model)
        self.quantized = recipe.quantization is not None or is_stored_in_4bit(self.config)
        if gpu and recipe.precision == "auto":
            self.dtype = torch.bfloat16 if bears(self.config.model_type, torch.bfloat16) else torch.float32
        else:
            self.dtype = compute_dtype(recipe.precision, self.device, self.config.model_type)
        freeze_towers(model)
        freeze_lower_layers(text_backbone(model), recipe.freeze)
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.trained = adapter_size(model, recipe.lora) if recipe.lora else trainable
        self.frozen = self.size - (0 if recipe.lora else trainable)
        self._shared = 0
        """Frozen weights that whole models have in common, and sharded ones each have a copy of."""
        self._own_packed = self._packed = _packable(model) if self.quantized else 0
        """Frozen weights in 4 bits: the model's own, and those of all models."""
        self._scoring = 0
        """Bytes for a pass of the largest reward model."""
        tables = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        self._table, self._tables = _count(model.get_input_embeddings()), _count(nn.ModuleList(tables))
        self._backbones = 1
        if isinstance(recipe, DpoRecipe) or (
            isinstance(recipe, PolicyRecipe) and recipe.reference_kl.coefficient
        ):
            self._shared, self.frozen = self.frozen, self.size
        if isinstance(recipe, PolicyRecipe):
            self._add_policy_models(recipe, _count(model.base_model))

    def _add_policy_models(self, recipe: PolicyRecipe, backbone: int) -> None:
        if self._uses_critic and recipe.critic == "separate":
            self._backbones = 2
            self.trained += self.trained if recipe.lora else backbone
            if recipe.lora and recipe.critic_init == "policy":
                self._shared += backbone
            elif recipe.lora:
                self.frozen, self._packed = self.frozen + backbone, 2 * self._packed
        for reward in filter(None, [*recipe.rewards, recipe.evaluation.judge]):
            for name in reward.models:
                scorer = load_shapes(model_in(name), with_lm_head=False)
                self.frozen += _count(scorer)
                if reward.quantization or is_stored_in_4bit(scorer.config):
                    self._packed += _packable(scorer)
                if self.device.type == "cuda":
                    tokens = recipe.token_budget or token_budget(
                        scorer.config, self.dtype, self.device, self.limit
                    )
                    need = min(tokens, recipe.batch_size * self.longest) * layer_bytes(
                        scorer.config, self.dtype, self.device
                    )
                    self._scoring = max(self._scoring, need)

    def state(self, processes: int, sharded: bool) -> int:
        """Bytes on each process for weights, gradients and the optimizer."""
        item = self.dtype.itemsize
        packed, frozen = int(BYTES_PER_WEIGHT * self._packed), self.frozen - self._packed
        if sharded:
            return packed + (16 * self.trained + item * (frozen + self._shared)) // processes
        return packed + (16 + item % 4) * self.trained + item * frozen

    def plan(self, processes: int, sharded: bool) -> Plan:
        """What the recipe leaves open is picked to fit. If nothing does, it is what needs the least."""
        asked, room = self.recipe.activation_checkpointing, USABLE * self.limit
        plain, lean = (self._plan(processes, sharded, recomputes) for recomputes in (False, True))
        if asked is not None:
            return lean if asked else plain
        wanted = min(EFFICIENT_TOKENS, self._rows(processes) * self._row_tokens, lean.token_budget)
        is_short = plain.token_budget < wanted or (plain.peak > room and lean.peak < plain.peak)
        return lean if is_short else plain

    def peak(self, processes: int, sharded: bool) -> int:
        """Bytes on each process."""
        return self.plan(processes, sharded).peak

    def least(self, processes: int, sharded: bool) -> int:
        """Bytes below which no retry can help. A CPU can swap, so there only the weights count."""
        if self.device.type == "cpu":
            gathers = sharded and isinstance(self.recipe, PolicyRecipe)
            return LIBRARIES + self.state(processes, sharded) + gathers * self.size * self.dtype.itemsize
        return self._peak(processes, sharded, self.recipe.activation_checkpointing is not False, tokens=1)

    def host(self, processes: int) -> int:
        """Bytes of main memory for each process beside its GPU, without the mapped files of the weights."""
        recipe = self.recipe
        keeps_best = isinstance(recipe, RewardRecipe) and recipe.keep == "best"
        if isinstance(recipe, PolicyRecipe):
            keeps_best = recipe.evaluation.judge is not None and recipe.evaluation.keep == "best"
        loading = 4 * self.size if self.dtype == torch.float32 and not self.quantized else 0
        if getattr(self.config.get_text_config(), "num_experts_per_tok", None):
            loading = max(loading, 2 * self.size)  # transformers joins the experts, which copies them.
        checkpoint = 12 * self.trained // processes if recipe.checkpoint.keep else 0
        return CUDA_LIBRARIES + 4 * self.trained * keeps_best + max(loading, checkpoint, self._saving)

    def with_recipe(self, recipe: LanguageRecipe) -> "MemoryEstimate":
        other = MemoryEstimate(recipe, self.longest, self._uses_critic, self._gpu)
        other.limit = self.limit
        return other

    @property
    def saved_bytes(self) -> int:
        """For each weight of the saved model."""
        return 2 if self.quantized else 4

    @property
    def _saving(self) -> int:
        return max(self.saved_bytes * self._tables, min(self.saved_bytes * self.size, SHARD_BYTES))

    @property
    def _row_tokens(self) -> int:
        return self.longest * (2 if isinstance(self.recipe, RewardRecipe | DpoRecipe) else 1)

    def _rows(self, processes: int) -> int:
        return math.ceil(self.recipe.batch_size / processes)

    def _plan(self, processes: int, sharded: bool, recomputes: bool) -> Plan:
        recipe = self.recipe
        if recipe.token_budget:
            tokens = recipe.token_budget
        elif self.device.type == "cpu":
            # Each micro-batch adds to every gradient, which on a CPU costs as much as 250 tokens.
            memory = GIB if isinstance(recipe, RewardRecipe) or recipe.lora else 2 * GIB
            tokens = token_budget(self.config, self.dtype, self.device, memory // self._backbones)
        else:
            room = USABLE * self.limit - LIBRARIES - self.state(processes, sharded)
            room *= SHARDED_SHARE if sharded else 1
            sizes = range(MOST_TOKENS["cuda"], 0, -TOKEN_STEP)
            fitting = (
                size for size in sizes if self._training(processes, sharded, recomputes, size, True) <= room
            )
            tokens = next(fitting, TOKEN_STEP)
        return Plan(sharded, recomputes, tokens, self._peak(processes, sharded, recomputes, tokens))

    def _peak(self, processes: int, sharded: bool, recomputes: bool, tokens: int) -> int:
        state = self.state(processes, sharded)
        stages = [self._training(processes, sharded, recomputes, tokens), self._scoring]
        if isinstance(self.recipe, PolicyRecipe):
            stages.append(self._sampling(processes, sharded, tokens))
        if self.dtype != torch.float32 and not sharded:
            # The start-up check widens the embeddings and the head, before there is an optimizer.
            stages.append(4 * self._tables - 12 * self.trained)
        if self.device.type == "cpu":
            stages.append(self._saving)
        return LIBRARIES + state + max(stages)

    def _training(
        self, processes: int, sharded: bool, recomputes: bool, budget: int, is_full: bool = False
    ) -> int:
        """Bytes for one micro-batch. It is the whole batch if that is smaller, unless it `is_full`."""
        recipe, batch = self.recipe, self._rows(processes) * self._row_tokens
        tokens = max(budget if is_full else min(budget, batch), self._row_tokens)
        at_once = self._backbones if sharded else 1
        need = at_once * tokens * activation_bytes(self.config, self.dtype, self.device, recomputes)
        if not isinstance(recipe, RewardRecipe):
            actions = tokens
            if isinstance(recipe, PolicyRecipe):
                actions = min(tokens, self._rows(processes) * recipe.generation.max_new_tokens)
            need += self._head_bytes(actions * self.config.get_text_config().vocab_size)
        if sharded:  # FSDP2 reduces the embeddings and the head in one piece, through several whole buffers.
            return need + 16 * self._table
        if (
            self.device.type == "cuda" and not recipe.lora
        ):  # A table's gradient is made whole, and then added.
            need += (4 + self.dtype.itemsize) * self._table
        return need

    def _head_bytes(self, logits: int) -> int:
        return working_bytes(logits, self.limit if self.device.type == "cuda" else None)

    def _sampling(self, processes: int, sharded: bool, budget: int) -> int:
        """Bytes for the KV cache, a gathered copy of the policy and, on a CPU, a prepacked one."""
        assert isinstance(self.recipe, PolicyRecipe)
        rows, item, text = self._rows(processes), self.dtype.itemsize, self.config.get_text_config()
        row = self.longest * cache_bytes(self.config, self.dtype)
        if self.device.type == "cpu":
            return min(rows * row, CPU_CACHE) + (sharded + 1) * (self.size - self._own_packed) * item
        held = sharded * self.size * item
        if self._uses_critic and self.recipe.critic == "shared":  # It reads the sampler's hidden states.
            held += rows * self.recipe.generation.max_new_tokens * text.hidden_size * item
        free = self.limit - LIBRARIES - self.state(processes, sharded) - held
        prompts = min(budget, rows * (self.longest - self.recipe.generation.max_new_tokens))
        prefill, logits = prompts * layer_bytes(self.config, self.dtype, self.device), 12 * text.vocab_size
        cache = max(min(rows * row, int(CACHE_SHARE * free)), row)
        return held + cache + max(prefill, logits * min(cache // row, MAX_DECODE_ROWS))


def capacity(device: torch.device, processes: int) -> int:
    """Bytes for one of the `processes` processes on this machine."""
    return gpu_memory(device) if device.type == "cuda" else psutil.virtual_memory().total // processes


def best_plan(estimate: MemoryEstimate, processes: int) -> Plan:
    """`sharding: auto` shards only where whole models are too large, and shards are smaller."""
    mode = "fsdp" if launcher_asks_for_fsdp() else estimate.recipe.sharding
    whole = estimate.plan(processes, sharded=False)
    if processes == 1 or mode == "ddp" or estimate.quantized:
        return whole
    sharded = estimate.plan(processes, sharded=True)
    is_better = whole.peak > USABLE * estimate.limit and sharded.peak < whole.peak
    return sharded if mode == "fsdp" or is_better else whole


def shortfall(estimate: MemoryEstimate, processes: int) -> str | None:
    """If the run does not fit, the keys that would make it fit."""
    if (need := best_plan(estimate, processes).peak) <= estimate.limit:
        return None

    def peak_with(changes: dict[str, dict[str, Any]]) -> int:
        update = {key: value for change in changes.values() for key, value in change.items()}
        return best_plan(estimate.with_recipe(estimate.recipe.model_copy(update=update)), processes).peak

    changes: dict[str, dict[str, Any]] = {}
    for words, change in _savings(estimate.recipe):
        changes[words] = change
        if (need := peak_with(changes)) <= estimate.limit:
            break
    else:
        return (
            f"No key brings it below {need / GIB:.1f} GiB. Use a smaller model, shorter texts "
            "(data.max_tokens, generation.max_new_tokens) or, with sharding: fsdp, more processes."
        )
    for words in list(changes)[:-1]:
        others = {key: change for key, change in changes.items() if key != words}
        if (words != _LORA or _QUANTIZED not in changes) and peak_with(others) <= estimate.limit:
            changes = others
    return f"It would fit with {' and '.join(changes)}."


def _savings(recipe: LanguageRecipe) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each change in words and as keys, first those that alter the result least."""
    for key in ("token_budget", "activation_checkpointing"):
        if getattr(recipe, key) not in (None, True):
            yield f"{key}: null", {key: None}
    if recipe.sharding == "ddp":
        yield "sharding: auto", {"sharding": "auto"}
    if recipe.precision == "fp32":
        yield "precision: auto", {"precision": "auto"}
    if isinstance(recipe, PolicyRecipe) and recipe.critic == "separate":
        yield "critic: shared", {"critic": "shared", "critic_init": "policy"}
    if recipe.lora is None:
        yield _LORA, {"lora": LoraSettings()}
    if recipe.quantization is None:
        yield _QUANTIZED, {"quantization": "4bit"}
    if isinstance(recipe, PolicyRecipe):
        at = [
            index for index, reward in enumerate(recipe.rewards) if reward.models and not reward.quantization
        ]
        rewards = [reward.model_copy(update={"quantization": "4bit"}) for reward in recipe.rewards]
        if at:
            yield " and ".join(f"rewards.{index}.{_QUANTIZED}" for index in at), {"rewards": rewards}


def plan_run(estimate: MemoryEstimate, processes: int) -> Plan:
    """The same on all processes. It refuses a run that cannot fit, and warns of one that may not."""
    limit = estimate.limit = min(gather([estimate.limit]))
    plan = best_plan(estimate, processes)
    if advice := shortfall(estimate, processes):
        sizes = f"{plan.peak / GIB:.1f} GiB a process, and has {limit / GIB:.1f}."
        if plan.sharded and isinstance(estimate.recipe, PolicyRecipe):
            whole = estimate.size * estimate.dtype.itemsize
            sizes += f" Sampling gathers the whole policy, {whole / GIB:.1f} GiB, on each process."
        if estimate.least(processes, plan.sharded) > limit:
            raise UserError(f"This run needs about {sizes} {advice}")
        note(f"This run may need {sizes} {advice}")
    host, has = estimate.host(processes), capacity(torch.device("cpu"), local_processes())
    if estimate.device.type == "cuda" and host > has:
        note(f"This run may need {host / GIB:.1f} GiB of main memory a process, and has {has / GIB:.1f}.")
    if estimate.recipe.sharding == "fsdp" and not plan.sharded:
        note(
            "With one process there is nothing to shard."
            if processes == 1
            else "Weights in 4 bits are not sharded."
        )
    if plan.recomputes and estimate.recipe.activation_checkpointing is None:
        note("Memory is short, so activation checkpointing is on.")
    return plan


def _packable(model: PreTrainedModel) -> int:
    """The weights that quantization puts in 4 bits."""
    layers = quantizable(nn.ModuleList(layers_of(text_backbone(model)))).values()
    return sum(layer.get_parameter("weight").numel() for layer in layers)


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
