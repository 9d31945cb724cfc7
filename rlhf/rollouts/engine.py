"""The built-in engine: our own decode loop or, for models that it cannot drive, `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlhf.core.token_budget import TokenBudget
from rlhf.models.checks import DECODED_IN_CHECK, failure, is_close, probes_for, report_fallback
from rlhf.models.language_model import LanguageModel, TokenBatch
from rlhf.models.memory import decode_batches
from rlhf.models.packing import Ids, pad, split_by_budget
from rlhf.rollouts.cache import DecodeCache, Replayer, Step, record_graph
from rlhf.rollouts.prepacked import prepacked_layers, prepacked_linear
from rlhf.rollouts.sampler import Generation, Request, StopCriteria, draw, random_streams

# So the start-up check, which is shorter, makes no second copy of a model in fp32.
STEPS_WORTH_PREPACKING = 4


WholeModel = Callable[[], AbstractContextManager[LanguageModel]]
"""Gathers one whole copy of a sharded model, so that no token waits for another process."""


class Engine:
    """The built-in `Sampler`. It runs the trainer's own modules, in the trainer's process."""

    def __init__(
        self, model: LanguageModel, stops: StopCriteria, budget: TokenBudget, gather: WholeModel | None = None
    ) -> None:
        self._stops, self._budget, self._gather = stops, budget, gather
        self._replayer = Replayer(SYNC_SETTINGS[model.backbone.device.type].record)
        self.update_weights(model, version=0)

    def update_weights(self, model: LanguageModel, version: int) -> None:
        """Nothing is copied, since the optimizer writes into the modules that this runs."""
        self._model, self._version = model, version

    def generate(self, requests: Sequence[Request], hidden_states: bool = False) -> list[Generation]:
        """Every process must call it, if the model is sharded."""
        prompts = [request.prompt_ids for request in requests]
        longest = max((request.max_new_tokens for request in requests), default=1)
        uniforms = random_streams([request.seed for request in requests], longest)
        with self._gather() if self._gather else nullcontext(self._model) as model:
            decoder = self._decoder(model)
            batch = self._budget.retrying(lambda: decoder.sample(prompts, uniforms, hidden_states))
        return [self._generation(batch, row, request) for row, request in enumerate(requests)]

    def _decoder(self, model: LanguageModel) -> "DecodeLoop | PlainSampler":
        if not model.owns_decode_loop:
            return PlainSampler(model, self._stops.ids, self._budget)
        strings = self._stops if self._stops.strings else None
        return DecodeLoop(model, self._stops.ids, self._budget, strings, self._replayer)

    def _generation(self, batch: "DecodedBatch", row: int, request: Request) -> Generation:
        ids = batch.ids[row][: request.max_new_tokens]
        end = self._stops.string_end(request.prompt_ids, ids)
        has_stopped, length = end is not None or ids[-1] in self._stops.ids, end or len(ids)
        return Generation(
            ids[:length],
            batch.log_prob[row, :length].tolist(),
            "stop" if has_stopped else "length",
            self._version,
            None if batch.states is None else batch.states[row, :length],
        )


@dataclass
class DecodedBatch:
    """Rows that were decoded together."""

    ids: list[Ids]
    """Each up to its first stop token."""
    finished: list[bool]
    log_prob: Tensor
    """[batch, time] In main memory, and meaningless past a row's end."""
    states: Tensor | None
    """[batch, time, width] The hidden state that each token was drawn from, if asked for and at hand."""

    @classmethod
    def cut_at_stops(
        cls, tokens: Tensor, stop_ids: Sequence[int], log_prob: Tensor, states: Tensor | None
    ) -> "DecodedBatch":
        """From `tokens` [batch, time], in which anything may follow a stop token."""
        stops = torch.isin(tokens, tokens.new_tensor(stop_ids))
        finished = stops.any(dim=1)
        lengths = torch.where(finished, stops.int().argmax(dim=1) + 1, tokens.shape[1])
        ids = [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
        return cls(ids, finished.tolist(), log_prob.cpu(), states)


@dataclass(frozen=True)
class SyncSettings:
    """How often shapes change. On a GPU, a sync waits for the device, and a change is a new recording."""

    interval: int
    """Steps between syncs, in which the host learns which sequences have finished."""
    drop_at: float
    """The share of finished rows at which they are dropped. Until then their tokens are ignored."""
    column_step: int
    """The cache is read in multiples of this many columns."""
    record: Callable[[Step], Step] | None


SYNC_SETTINGS = {"cpu": SyncSettings(1, 0, 1, None), "cuda": SyncSettings(16, 0.25, 256, record_graph)}


class DecodeLoop:
    """Prefills each distinct prefix once, drops finished rows, and keeps what the passes already know."""

    def __init__(
        self,
        model: LanguageModel,
        stop_ids: Sequence[int],
        budget: TokenBudget,
        stops: StopCriteria | None = None,
        replayer: Replayer | None = None,
    ) -> None:
        """With `stops`, a row also ends at a stop string, though not always at the very token."""
        self.model, self.stop_ids, self.budget, self._stops = model, stop_ids, budget, stops
        self._sync = SYNC_SETTINGS[model.backbone.device.type]
        self._replayer = replayer or Replayer(self._sync.record)

    @torch.no_grad()
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> DecodedBatch:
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
        return DecodedBatch.cut_at_stops(tokens, self.stop_ids, log_prob, states)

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
                        [self._stops.has_string_in_tail(ids, sync.interval) for ids in written]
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
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> DecodedBatch:
        uniforms = uniforms.to(self.model.backbone.device)
        tokens, log_prob = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms)
        with self._plain_model(uniforms.shape[1]):
            for rows in decode_batches(self.model.model, prompts, uniforms.shape[1], self.budget.share):
                tokens[rows], log_prob[rows] = self._generate([prompts[row] for row in rows], uniforms[rows])
        return DecodedBatch.cut_at_stops(tokens, self.stop_ids, log_prob, states=None)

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
        saved_config, was_packed = model.generation_config, backbone.packed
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
            model.generation_config = saved_config
            backbone.set_packed(was_packed)
            vars(layer).pop("forward", None)


@torch.no_grad()
def check_decode_loop(model: LanguageModel) -> None:
    """Turn the decode loop on, if it gives the hidden states of the packed pass. `model` is in fp32."""

    def agrees() -> bool:
        probes = probes_for(model.backbone.config)
        uniforms = random_streams([[0, row] for row in range(len(probes))], DECODED_IN_CHECK)
        batch = DecodeLoop(model, [], TokenBudget(512)).sample(probes, uniforms, keep_states=True)
        assert batch.states is not None
        return is_close(batch.states.flatten(0, 1), model(TokenBatch(probes, batch.ids))[0])

    if model.chunks_head and model.backbone.packed:
        model.owns_decode_loop = report_fallback(model.backbone, "the decode loop", failure(agrees))
