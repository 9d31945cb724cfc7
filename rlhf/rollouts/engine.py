"""The built-in engine: our own decode loop or, for models that it cannot drive, `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlhf import kernels
from rlhf.core.token_budget import TokenBudget
from rlhf.models.checks import DECODED_IN_CHECK, failure, is_close, probes_for, report_fallback
from rlhf.models.language_model import LanguageModel, TokenBatch
from rlhf.models.memory import decode_batches
from rlhf.models.packing import Ids, pad
from rlhf.rollouts.cache import Cache, DenseCache, Drawn
from rlhf.rollouts.graphs import Graphs
from rlhf.rollouts.sampler import Generation, Request, StopCriteria, draw, random_streams

if TYPE_CHECKING:
    from rlhf.rollouts.paged_cache import PagedCache

WholeModel = Callable[[], AbstractContextManager[LanguageModel]]
"""Gathers one whole copy of a sharded model, so that no token waits for another process."""


class Engine:
    """The built-in `Sampler`. It runs the trainer's own modules, in the trainer's process."""

    def __init__(
        self, model: LanguageModel, stops: StopCriteria, budget: TokenBudget, gather: WholeModel | None = None
    ) -> None:
        self._stops, self._budget, self._gather = stops, budget, gather
        self.paged_cache: PagedCache | None = None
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
        if model.pages_cache and self.paged_cache is None:
            self.paged_cache = new_paged_cache(model.backbone.device, records=True)
        return DecodeLoop(model, self._stops.ids, self._budget, strings, self.paged_cache)

    def _generation(self, batch: "DecodedBatch", row: int, request: Request) -> Generation:
        ids = batch.ids[row][: request.max_new_tokens]
        end = self._stops.string_end(request.prompt_ids, ids)
        has_stopped, length = end is not None or ids[-1] in self._stops.ids, end or len(ids)
        return Generation(
            ids[:length],
            batch.log_prob[row, :length].tolist(),
            "stop" if has_stopped else "length",
            self._version,
            None if batch.states is None else batch.states[row][:length],
        )


@dataclass
class DecodedBatch:
    """Rows that were decoded together."""

    ids: list[Ids]
    """Each up to its first stop token."""
    finished: list[bool]
    log_prob: Tensor
    """[batch, time] In main memory, and meaningless past a row's end."""
    states: list[Tensor] | None
    """[time, width] for each row: the state that each token was drawn from, if asked for and at hand."""

    def extend(self, row: int, tokens: Ids, stop_ids: Sequence[int]) -> None:
        """Anything may follow a stop token in `tokens`."""
        end = min((tokens.index(stop) + 1 for stop in stop_ids if stop in tokens), default=None)
        self.ids[row] += tokens[:end]
        self.finished[row] = end is not None

    @classmethod
    def empty(cls, rows: int, time: int) -> "DecodedBatch":
        return cls([[] for _ in range(rows)], [False] * rows, torch.zeros(rows, time), None)


def new_paged_cache(device: torch.device, records: bool) -> "PagedCache":
    from rlhf.rollouts.paged_cache import PagedCache

    return PagedCache(device, Graphs() if records and device.type == "cuda" else None)


@dataclass
class DecodeLoop:
    """The scheduler. A row starts when the cache has room for it, and leaves when it has finished."""

    model: LanguageModel
    stop_ids: Sequence[int]
    budget: TokenBudget
    stops: StopCriteria | None = None
    """With these, a row also ends at a stop string, though not always at the very token."""
    paged_cache: "PagedCache | None" = None

    @torch.no_grad()
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> DecodedBatch:
        """`uniforms` [batch, time] are in main memory, and also set the limit."""
        batch, limit = DecodedBatch.empty(*uniforms.shape), uniforms.shape[1]
        lengths, states = np.zeros(len(prompts), dtype=np.int64), [list[Tensor]() for _ in prompts]
        waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))

        def cells(rows: list[int], steps: int) -> tuple[np.ndarray, np.ndarray]:
            return np.array(rows)[:, None], lengths[rows, None] + np.arange(steps)

        def keep(rows: list[int], drawn: Drawn) -> None:
            tokens, log_prob, hidden = drawn
            batch.log_prob[cells(rows, tokens.shape[1])] = log_prob.cpu()
            lengths[rows] += tokens.shape[1]
            for row, new in zip(rows, tokens.tolist(), strict=True):
                batch.extend(row, new, self.stop_ids)
            for row, own in zip(rows, hidden, strict=True) if keep_states else ():
                states[row].append(own)
            cache.release({row for row in rows if self._has_ended(batch, row, limit, tokens.shape[1])})

        with closing(self._open_cache(prompts, limit)) as cache:
            while waiting or cache.rows:
                if waiting and (count := cache.room_for(prompts[row] + batch.ids[row] for row in waiting)):
                    rows, waiting = waiting[:count], waiting[count:]
                    contexts = [prompts[row] + batch.ids[row] for row in rows]
                    keep(rows, cache.prefill(rows, contexts, uniforms[cells(rows, 1)]))
                else:
                    steps = min(cache.interval, limit - int(lengths[cache.rows].max()))
                    waiting[:0] = cache.preempt(steps)
                    last = [batch.ids[row][-1] for row in cache.rows]
                    keep(cache.rows, cache.decode(last, uniforms[cells(cache.rows, steps)]))
        if keep_states:
            batch.states = [torch.cat(own)[: len(ids)] for own, ids in zip(states, batch.ids, strict=True)]
        return batch

    def _open_cache(self, prompts: list[Ids], limit: int) -> Cache:
        if self.paged_cache is None:
            return DenseCache(self.model, self.budget, limit)
        self.paged_cache.open(self.model, self.budget, max(map(len, prompts), default=0), limit)
        return self.paged_cache

    def _has_ended(self, batch: DecodedBatch, row: int, limit: int, new: int) -> bool:
        ids = batch.ids[row]
        if batch.finished[row] or len(ids) == limit:
            return True
        return self.stops is not None and self.stops.has_string_in_tail(ids, new)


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
        batch = DecodedBatch.empty(*uniforms.shape)
        batch.log_prob.copy_(log_prob)
        for row, drawn in enumerate(tokens.tolist()):
            batch.extend(row, drawn, self.stop_ids)
        return batch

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
        # The samples must come from the learner's arithmetic, which rounds the logits less.
        head, layer = self.model.head.centred(), model.get_output_embeddings()
        if head.weight is not None:
            vars(layer)["forward"] = lambda states: head.products(states.flatten(0, 1)).unflatten(
                0, states.shape[:2]
            )
        try:
            yield
        finally:
            model.generation_config = saved_config
            backbone.set_packed(was_packed)
            vars(layer).pop("forward", None)


@torch.no_grad()
def check_decode_loop(model: LanguageModel) -> None:
    """Turn the decode loop on, if it gives the hidden states of the packed pass. `model` is in fp32."""

    backbone = model.backbone

    def agrees(paged: bool) -> bool:
        probes, cache = (
            probes_for(backbone.config),
            new_paged_cache(backbone.device, False) if paged else None,
        )
        uniforms = random_streams([[0, row] for row in range(len(probes))], DECODED_IN_CHECK)
        batch = DecodeLoop(model, [], TokenBudget(512), None, cache).sample(
            probes, uniforms, keep_states=True
        )
        assert batch.states is not None
        return is_close(torch.cat(batch.states), model(TokenBatch(probes, batch.ids))[0])

    if not (model.chunks_head and backbone.packed):
        return
    if kernels.usable(backbone.device):
        model.pages_cache = report_fallback(backbone, "the paged cache", failure(lambda: agrees(True)))
    model.owns_decode_loop = model.pages_cache or report_fallback(
        backbone, "the decode loop", failure(lambda: agrees(False))
    )
