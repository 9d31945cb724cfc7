"""The built-in engine: our own decode loop or, for models that it cannot drive, `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlhf.core.token_budget import TokenBudget
from rlhf.models.build import Placement, Skeleton
from rlhf.models.language_model import LanguageModel
from rlhf.models.memory import decode_batches
from rlhf.models.packing import Ids, pad, split_by_budget
from rlhf.parallel.fsdp import gathered
from rlhf.rollouts.cache import DecodeCache, Replayer, Step, record_graph
from rlhf.rollouts.prepacked import prepacked_layers, prepacked_linear
from rlhf.rollouts.sampler import Generations, Sampler, StopStrings, draw

# So the start-up check, which is shorter, makes no second copy of a model in fp32.
STEPS_WORTH_PREPACKING = 4


def build_sampler(
    model: LanguageModel, stop_ids: Sequence[int], budget: TokenBudget, stops: StopStrings | None = None
) -> Sampler:
    """The decode loop retires a row at its stop string. Only `stops.finish` cuts completions exactly."""
    if model.owns_decode_loop:
        return DecodeLoop(model, stop_ids, budget, stops if stops and stops.strings else None)
    return PlainSampler(model, stop_ids, budget)


@dataclass(frozen=True)
class SyncSettings:
    """How often shapes change. On a GPU, a look waits for the device, and a change is a new recording."""

    interval: int
    """Steps between looks at which rows have finished."""
    drop_at: float
    """The share of finished rows at which they are dropped. Until then their tokens are ignored."""
    column_step: int
    record: Callable[[Step], Step] | None


SYNC_SETTINGS = {"cpu": SyncSettings(1, 0, 1, None), "cuda": SyncSettings(16, 0.25, 256, record_graph)}


class DecodeLoop:
    """Prefills each distinct prefix once, retires finished rows, and keeps what the passes already know."""

    def __init__(
        self,
        model: LanguageModel,
        stop_ids: Sequence[int],
        budget: TokenBudget,
        stops: StopStrings | None = None,
    ) -> None:
        self.model, self.stop_ids, self.budget, self._stops = model, stop_ids, budget, stops
        self._sync = SYNC_SETTINGS[model.backbone.device.type]
        self._replayer = Replayer(self._sync.record)

    @torch.no_grad()
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Generations:
        backbone = self.model.backbone
        uniforms = uniforms.to(backbone.device)
        tokens = torch.zeros_like(uniforms, dtype=torch.long)
        log_prob = torch.zeros_like(uniforms)
        states = self._new_states(*uniforms.shape) if keep_states else None
        for rows in decode_batches(self.model.model, prompts, uniforms.shape[1], self.budget.share):
            try:
                self._decode(prompts, rows, uniforms, (tokens, log_prob, states))
            finally:
                self._replayer.forget()
        return Generations.cut_at_stops(tokens, self.stop_ids, log_prob, states)

    def _new_states(self, *shape: int) -> Tensor:
        weight = self.model.model.get_output_embeddings().weight
        return weight.new_zeros(*shape, weight.shape[1])

    def _decode(
        self,
        prompts: list[Ids],
        rows: list[int],
        uniforms: Tensor,
        results: tuple[Tensor, Tensor, Tensor | None],
    ) -> None:
        """Fill `rows` of the results: tokens and log-probabilities [batch, time], and their states."""
        all_tokens, all_log_prob, all_states = results
        backbone, head, steps, sync = (
            self.model.backbone,
            self.model.head.centred(),
            uniforms.shape[1],
            self._sync,
        )
        assert head.weight is not None
        live, stop_ids = all_tokens.new_tensor(rows), all_tokens.new_tensor(self.stop_ids)
        finished = torch.zeros_like(live, dtype=torch.bool)

        cache = DecodeCache(backbone, [prompts[row] for row in rows], steps, sync.column_step, self._replayer)
        states = self._new_states(len(rows))
        for part in split_by_budget([[prompts[row]] for row in rows], self.budget.tokens):
            states[part] = cache.prefill(part)

        prepacks = steps >= STEPS_WORTH_PREPACKING
        project = (
            prepacked_linear(head.weight, head.bias, len(rows))
            if prepacks
            else partial(F.linear, weight=head.weight, bias=head.bias)
        )
        with prepacked_layers(backbone, len(rows)) if prepacks else nullcontext(), torch.inference_mode():
            for step in range(steps):
                tokens, log_prob = draw(head.finish(project(states)), uniforms[live, step])
                all_tokens[live, step], all_log_prob[live, step] = tokens, log_prob
                if all_states is not None:
                    all_states[live, step] = states
                finished |= (tokens[:, None] == stop_ids).any(dim=1)
                syncs = (step + 1) % sync.interval == 0
                if syncs and self._stops:
                    written = all_tokens[live, : step + 1].tolist()
                    finished |= finished.new_tensor(
                        [self._stops.is_in_tail(ids, sync.interval) for ids in written]
                    )
                known_finished = int(finished.sum()) if syncs else 0
                if step == steps - 1 or known_finished == len(live):
                    break
                if known_finished > sync.drop_at * len(live):
                    kept = cache.drop_finished(finished)
                    live, tokens, finished = live[kept], tokens[kept], finished[kept]
                states = cache.step(tokens)


@dataclass
class PlainSampler:
    """`generate` runs the model and its cache. The tokens are drawn here, just as the decode loop does."""

    model: LanguageModel
    stop_ids: Sequence[int]
    budget: TokenBudget

    @torch.no_grad()
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Generations:
        uniforms = uniforms.to(self.model.backbone.device)
        tokens, log_prob = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms)
        with self._plain_model(uniforms.shape[1]):
            for rows in decode_batches(self.model.model, prompts, uniforms.shape[1], self.budget.share):
                tokens[rows], log_prob[rows] = self._generate([prompts[row] for row in rows], uniforms[rows])
        return Generations.cut_at_stops(tokens, self.stop_ids, log_prob, states=None)

    def _generate(self, prompts: list[Ids], uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and log-probabilities, [rows, time] like `uniforms`."""
        batch = pad(prompts, 0, uniforms.device, left=True)
        tokens, log_prob = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms)

        def force_drawn_token(ids: Tensor, logits: Tensor) -> Tensor:
            step = ids.shape[1] - batch["input_ids"].shape[1]
            tokens[:, step], log_prob[:, step] = draw(logits / self.model.temperature, uniforms[:, step])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, step, None], 0)

        self.model.model.generate(**batch, logits_processor=LogitsProcessorList([force_drawn_token]))
        return tokens, log_prob

    @contextmanager
    def _plain_model(self, new_tokens: int) -> Iterator[None]:
        # Passing a config is not enough: `generate` fills its gaps from the checkpoint's own.
        model, backbone = self.model.model, self.model.backbone
        own_config, was_packed = model.generation_config, backbone.packed
        model.generation_config = GenerationConfig(
            max_new_tokens=new_tokens, eos_token_id=list(self.stop_ids) or None, pad_token_id=0
        )
        backbone.set_packed(False)
        # In bf16 the learner centres the head, and the samples must come from the same arithmetic.
        head, layer = self.model.head.centred(), model.get_output_embeddings()
        if head.weight is not None:
            vars(layer)["forward"] = partial(F.linear, weight=head.weight, bias=head.bias)
        try:
            yield
        finally:
            model.generation_config = own_config
            backbone.set_packed(was_packed)
            vars(layer).pop("forward", None)


@dataclass
class GatheringSampler:
    """Each process gathers one whole copy, so that no token waits for another process."""

    skeleton: Skeleton[LanguageModel]
    placement: Placement
    stop_ids: Sequence[int]
    budget: TokenBudget
    stops: StopStrings

    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Generations:
        with self.skeleton.filled(
            partial(gathered, dtype=self.placement.dtype), self.placement.device
        ) as model:
            sampler = build_sampler(model, self.stop_ids, self.budget, self.stops)
            return sampler.sample(prompts, uniforms, keep_states)
