"""Sampling through `generate`, for models that the decode loop cannot drive."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlhf.core.budget import Budget
from rlhf.lm.language_model import LanguageModel
from rlhf.lm.packing import Ids
from rlhf.lm.padding import pad
from rlhf.lm.replies import Replies, draw
from rlhf.lm.sizes import decode_waves


@dataclass
class PlainSampler:
    """`generate` runs the model and its cache. The tokens are drawn here, just as the decode loop does."""

    model: LanguageModel
    stop_ids: Sequence[int]
    budget: Budget

    @torch.no_grad()
    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Replies:
        uniforms = uniforms.to(self.model.trunk.device)
        tokens, log_prob = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms)
        with self._plain_model(uniforms.shape[1]):
            for rows in decode_waves(self.model.model, prompts, uniforms.shape[1], self.budget.share):
                tokens[rows], log_prob[rows] = self._generate([prompts[row] for row in rows], uniforms[rows])
        return Replies.cut_at_stops(tokens, self.stop_ids, log_prob, states=None)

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
        model, trunk = self.model.model, self.model.trunk
        own_config, was_packed = model.generation_config, trunk.packed
        model.generation_config = GenerationConfig(
            max_new_tokens=new_tokens, eos_token_id=list(self.stop_ids) or None, pad_token_id=0
        )
        trunk.set_packed(False)
        # In bf16 the learner centres the head, and the samples must come from the same arithmetic.
        head, layer = self.model.head.centred(), model.get_output_embeddings()
        if head.weight is not None:
            vars(layer)["forward"] = partial(F.linear, weight=head.weight, bias=head.bias)
        try:
            yield
        finally:
            model.generation_config = own_config
            trunk.set_packed(was_packed)
            vars(layer).pop("forward", None)
