"""The decode loop."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.core.budget import Budget
from rlhf.lm.cache import DecodeCache
from rlhf.lm.graphs import Replayer, Step, record_graph
from rlhf.lm.language_model import LanguageModel
from rlhf.lm.packing import Ids, split_by_budget
from rlhf.lm.plain_sampler import PlainSampler
from rlhf.lm.prepacked import prepacked_layers, prepacked_linear
from rlhf.lm.replies import Replies, Sampler, draw
from rlhf.lm.sizes import decode_waves
from rlhf.lm.stops import StopStrings


def build_sampler(
    model: LanguageModel, stop_ids: Sequence[int], budget: Budget, stops: StopStrings | None = None
) -> Sampler:
    """The decode loop retires a row at its stop string. Only `stops.finish` cuts replies exactly."""
    if model.owns_decode_loop:
        return DecodeLoop(model, stop_ids, budget, stops if stops and stops.strings else None)
    return PlainSampler(model, stop_ids, budget)


@dataclass(frozen=True)
class Pace:
    """How often shapes change. On a GPU, a look waits for the device, and a change is a new recording."""

    look_every: int
    """Steps between looks at which rows have finished."""
    retire_at: float
    """The share of finished rows at which they are dropped. Until then their tokens are ignored."""
    column_step: int
    record: Callable[[Step], Step] | None


# So the start-up check, which is shorter, makes no second copy of a model in fp32.
STEPS_WORTH_PREPACKING = 4
PACES = {"cpu": Pace(1, 0, 1, None), "cuda": Pace(16, 0.25, 256, record_graph)}


class DecodeLoop:
    """Prefills each distinct prefix once, retires finished rows, and keeps what the passes already know."""

    def __init__(
        self, model: LanguageModel, stop_ids: Sequence[int], budget: Budget, stops: StopStrings | None = None
    ) -> None:
        self.model, self.stop_ids, self.budget, self._stops = model, stop_ids, budget, stops
        self._pace = PACES[model.trunk.device.type]
        self._replayer = Replayer(self._pace.record)

    @torch.no_grad()
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Replies:
        trunk = self.model.trunk
        uniforms = uniforms.to(trunk.device)
        tokens = torch.zeros_like(uniforms, dtype=torch.long)
        log_prob = torch.zeros_like(uniforms)
        states = self._new_states(*uniforms.shape) if keep_states else None
        for rows in decode_waves(self.model.model, prompts, uniforms.shape[1], self.budget.share):
            try:
                self._decode(prompts, rows, uniforms, (tokens, log_prob, states))
            finally:
                self._replayer.forget()
        return Replies.cut_at_stops(tokens, self.stop_ids, log_prob, states)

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
        trunk, head, steps, pace = self.model.trunk, self.model.head.centred(), uniforms.shape[1], self._pace
        assert head.weight is not None
        live, stop_ids = all_tokens.new_tensor(rows), all_tokens.new_tensor(self.stop_ids)
        finished = torch.zeros_like(live, dtype=torch.bool)

        cache = DecodeCache(trunk, [prompts[row] for row in rows], steps, pace.column_step, self._replayer)
        states = self._new_states(len(rows))
        for part in split_by_budget([[prompts[row]] for row in rows], self.budget.tokens):
            states[part] = cache.prefill(part)

        prepacks = steps >= STEPS_WORTH_PREPACKING
        project = (
            prepacked_linear(head.weight, head.bias, len(rows))
            if prepacks
            else partial(F.linear, weight=head.weight, bias=head.bias)
        )
        with prepacked_layers(trunk, len(rows)) if prepacks else nullcontext(), torch.inference_mode():
            for step in range(steps):
                tokens, log_prob = draw(head.finish(project(states)), uniforms[live, step])
                all_tokens[live, step], all_log_prob[live, step] = tokens, log_prob
                if all_states is not None:
                    all_states[live, step] = states
                finished |= (tokens[:, None] == stop_ids).any(dim=1)
                looks = (step + 1) % pace.look_every == 0
                if looks and self._stops:
                    written = all_tokens[live, : step + 1].tolist()
                    finished |= finished.new_tensor(
                        [self._stops.is_in_tail(ids, pace.look_every) for ids in written]
                    )
                known_finished = int(finished.sum()) if looks else 0
                if step == steps - 1 or known_finished == len(live):
                    break
                if known_finished > pace.retire_at * len(live):
                    kept = cache.retire(finished)
                    live, tokens, finished = live[kept], tokens[kept], finished[kept]
                states = cache.step(tokens)
