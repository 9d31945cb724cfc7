"""How a reward model sees text, which needs none of its weights."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from rlhf.core.token_budget import TokenBudget
from rlhf.data.rows import Completion, Prompt, is_message
from rlhf.errors import UserError
from rlhf.models.build import Placement
from rlhf.models.chat import Fitted, Renderer
from rlhf.models.hardware import TOO_ROUGH_IN_BF16, compute_dtype, default_device
from rlhf.models.loading import context_length, load_model, load_tokenizer
from rlhf.models.lora import load_merged_classifier
from rlhf.models.memory import token_budget
from rlhf.models.scorer import Scorer
from rlhf.recipe.paths import adapter_base, model_in
from rlhf.recipe.schema import ChatSettings, Precision

# The section of a saved model's config.json that holds `offset`, `temperature` and `chat`.
CONFIG_KEY = "rlhf"


@dataclass(frozen=True)
class RewardRenderer:
    name: str
    renderer: Renderer
    max_tokens: int

    @classmethod
    def of(cls, name: str, config: Any, chat: ChatSettings | None = None) -> "RewardRenderer":
        """By default, with the chat settings that the model was trained with."""
        tokenizer = load_tokenizer(name)
        chat = chat or ChatSettings(**getattr(config, CONFIG_KEY, {}).get("chat", {}))
        return cls(name, Renderer(tokenizer, chat), context_length(config, tokenizer))


class RewardModel:
    def __init__(
        self, name: str, placement: Placement, label: str | int | None = None, tokens: int | None = None
    ) -> None:
        """`tokens` is the budget of a micro-batch."""
        name = model_in(name)
        is_adapter = adapter_base(name) is not None
        model = (
            load_merged_classifier(name)
            if is_adapter
            else load_model(AutoModelForSequenceClassification, name)
        )
        if model.config.model_type in TOO_ROUGH_IN_BF16:
            placement = replace(placement, dtype=torch.float32)
        view = RewardRenderer.of(name, model.config)
        self.renderer, self.max_tokens = view.renderer, view.max_tokens
        saved = getattr(model.config, CONFIG_KEY, {})
        self.offset, self.temperature = saved.get("offset", 0.0), saved.get("temperature", 1.0)
        """RL's reward is (score − offset)/temperature. `score` applies neither."""
        self.scorer = Scorer(model, self.max_tokens, _label_index(model.config, label, name))
        tokens = tokens or token_budget(model.config, placement.dtype, placement.device)
        self.scorer.place(
            placement.frozen(model, model.base_model), TokenBudget(tokens, not placement.sharded)
        )

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        precision: Precision = "fp32",
        device: torch.device | str | None = None,
        label: str | int | None = None,
    ) -> "RewardModel":
        """From a model's or an adapter's folder, the folder of the run that trained it, or a Hub id."""
        device = torch.device(device or default_device())
        return cls(str(path), Placement(device, compute_dtype(precision, device)), label)

    def score(self, prompts: Sequence[Prompt | None], completions: Sequence[Completion]) -> list[float]:
        """The raw logit for each completion. Prompts and completions are strings or lists of messages."""
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise UserError("score takes a list of prompts and an equally long list of completions.")
        for text in (*filter(None, prompts), *completions):
            if not isinstance(text, str) and not (isinstance(text, list) and all(map(is_message, text))):
                raise UserError(
                    f"A prompt or completion must be a string or a list of messages, not {text!r}."
                )
        fits = self.fit([prompt or "" for prompt in prompts], [[completion] for completion in completions])
        if None in fits:
            raise UserError(f"Text {fits.index(None)} is longer than the model's {self.max_tokens} tokens.")
        return [scores[0] for scores in self.score_fitted(fits) if scores is not None]

    def probability(self, score: float, other_score: float) -> float:
        """The calibrated probability that the completion with `score` is preferred."""
        return (1 + math.tanh((score - other_score) / self.temperature / 2)) / 2  # σ, without overflow.

    def fit(self, prompts: Sequence[Prompt], completions: Sequence[list[Completion]]) -> list[Fitted | None]:
        """The ids of each prompt's completions, or None where they do not fit even with fewer turns."""
        return [
            self.renderer.completions(*row, self.max_tokens) for row in zip(prompts, completions, strict=True)
        ]

    def score_fitted(self, fits: Sequence[Fitted | None]) -> list[list[float] | None]:
        texts = [ids for fit in fits if fit for ids in fit.ids]
        scores = iter(self.scorer.score_all(texts).tolist())
        return [[next(scores) for _ in fit.ids] if fit else None for fit in fits]


def _label_index(config: Any, label: str | int | None, name: str) -> int:
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    if label is None and len(names) == 1:
        return 0
    for choices in ([text.casefold() for text in names], [str(index) for index in range(len(names))]):
        if label is not None and str(label).casefold() in choices:
            return choices.index(str(label).casefold())
    problem = "has several outputs" if label is None else f"has no label {label}"
    raise UserError(f"{name} {problem}. Set `label` to the one to reward: {', '.join(names[:20])}.")
