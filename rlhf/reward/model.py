"""A trained reward model, which scores text through its own tokenizer and template."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from rlhf.data.layouts import is_message
from rlhf.data.rows import Prompt, Reply
from rlhf.errors import UserError
from rlhf.lm.hardware import compute_dtype, default_device
from rlhf.lm.loading import cast_parameters, context_length, load_config, load_model, load_tokenizer
from rlhf.lm.rendering import Renderer
from rlhf.lm.sizes import token_budget
from rlhf.recipe.schema import ChatSettings, Precision
from rlhf.reward.scorer import Scorer

# The section of a saved model's config.json that holds `offset` and `chat`.
CONFIG_KEY = "rlhf"


class RewardModel:
    def __init__(self, scorer: Scorer, renderer: Renderer, max_tokens: int, offset: float = 0.0) -> None:
        self.scorer = scorer
        self.renderer = renderer
        self.max_tokens = max_tokens
        self.offset = offset
        """The mean score of held-out replies. RL subtracts it, and `score` does not."""
        self.token_budget = token_budget(scorer.model)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        precision: Precision = "fp32",
        device: torch.device | str | None = None,
    ) -> "RewardModel":
        """From a model's folder, the folder of the run that trained it, or a Hub id."""
        name = str(Path(path, "model")) if Path(path, "model", "config.json").exists() else str(path)
        device = torch.device(device or default_device())
        config, tokenizer = load_config(name), load_tokenizer(name)
        model = load_model(AutoModelForSequenceClassification, name, device)
        if config.num_labels != 1:
            raise UserError(
                f"{name} has {config.num_labels} outputs, and a reward model has one. "
                "To reward one of its labels, call it from a reward function."
            )
        saved = getattr(config, CONFIG_KEY, {})
        limit = context_length(config, tokenizer)
        renderer = Renderer(tokenizer, ChatSettings(**saved.get("chat", {})))
        scorer = Scorer(model.requires_grad_(False), limit)
        cast_parameters(scorer, compute_dtype(precision, device))
        return cls(scorer, renderer, limit, saved.get("offset", 0.0))

    def score(self, prompts: Sequence[Prompt | None], completions: Sequence[Reply]) -> list[float]:
        """The raw logit for each completion. Prompts and completions are strings or lists of messages."""
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise UserError("score takes a list of prompts and an equally long list of completions.")
        for text in (*filter(None, prompts), *completions):
            if not isinstance(text, str) and not (isinstance(text, list) and all(map(is_message, text))):
                raise UserError(
                    f"A prompt or completion must be a string or a list of messages, not {text!r}."
                )
        groups = self.score_groups([prompt or "" for prompt in prompts], [[reply] for reply in completions])
        if None in groups:
            raise UserError(f"Text {groups.index(None)} is longer than the model's {self.max_tokens} tokens.")
        return [scores[0] for scores in groups if scores is not None]

    def score_groups(
        self, prompts: Sequence[Prompt], replies: Sequence[list[Reply]]
    ) -> list[list[float] | None]:
        """Scores for each prompt's replies, or None where they do not fit even without the oldest turns."""
        fitted = [self.renderer.replies(*row, self.max_tokens) for row in zip(prompts, replies, strict=True)]
        scores = iter(self.scorer.score_groups([fit.ids for fit in fitted if fit], self.token_budget))
        return [next(scores) if fit else None for fit in fitted]
