"""The decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.core.budget import Budget
from rlhf.lm.cache import DecodeCache
from rlhf.lm.language_model import LanguageModel
from rlhf.lm.packing import Ids, split_by_budget
from rlhf.lm.plain_sampler import PlainSampler
from rlhf.lm.prepacked import prepacked_layers, prepacked_linear
from rlhf.lm.replies import Replies, Sampler, draw
from rlhf.lm.sizes import decode_waves


def build_sampler(model: LanguageModel, stop_ids: Sequence[int], budget: Budget) -> Sampler:
    return (DecodeLoop if model.owns_decode_loop else PlainSampler)(model, stop_ids, budget)


@dataclass
class DecodeLoop:
    """Prefills each distinct prefix once, retires finished rows, and keeps what the passes already know."""

    model: LanguageModel
    stop_ids: Sequence[int]
    budget: Budget

    @torch.no_grad()
    def sample(self, prompts: list[Ids], uniforms: Tensor) -> Replies:
        trunk = self.model.trunk
        uniforms = uniforms.to(trunk.device)
        tokens = torch.zeros_like(uniforms, dtype=torch.long)
        log_prob = torch.zeros_like(uniforms)
        states = uniforms.new_zeros(*uniforms.shape, self._width, dtype=trunk.layers.dtype)
        for rows in decode_waves(self.model.model, prompts, uniforms.shape[1], self.budget.share):
            self._decode(prompts, rows, uniforms, (tokens, log_prob, states))
        return Replies.cut_at_stops(tokens, self.stop_ids, log_prob, states)

    @property
    def _width(self) -> int:
        return self.model.model.get_output_embeddings().weight.shape[1]

    def _decode(
        self, prompts: list[Ids], rows: list[int], uniforms: Tensor, results: tuple[Tensor, Tensor, Tensor]
    ) -> None:
        """Fill `rows` of the results: tokens and log-probabilities [batch, time], and their states."""
        all_tokens, all_log_prob, all_states = results
        trunk, head, steps = self.model.trunk, self.model.head.centred(), uniforms.shape[1]
        assert head.weight is not None
        live, stop_ids = all_tokens.new_tensor(rows), all_tokens.new_tensor(self.stop_ids)

        cache = DecodeCache(trunk, [prompts[row] for row in rows], steps)
        states = all_states.new_empty(len(rows), self._width)
        for part in split_by_budget([[prompts[row]] for row in rows], self.budget.tokens):
            states[part] = cache.prefill(part)

        project = prepacked_linear(head.weight, head.bias, len(rows))
        with prepacked_layers(trunk, len(rows)):
            for step in range(steps):
                tokens, log_prob = draw(head.finish(project(states)), uniforms[live, step])
                all_tokens[live, step], all_log_prob[live, step] = tokens, log_prob
                all_states[live, step] = states
                finished = torch.isin(tokens, stop_ids)
                if step == steps - 1 or finished.all():
                    break
                if finished.any():
                    kept = cache.retire(finished)
                    live, tokens = live[kept], tokens[kept]
                states = cache.step(tokens)
