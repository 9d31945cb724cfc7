"""A trained reward model, which scores text through its own tokenizer and chat template."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rlhf.core.token_budget import TokenBudget
from rlhf.data.messages import MessageReader
from rlhf.data.rows import Completion, Prompt
from rlhf.errors import UserError
from rlhf.models.build import Classifier, build_model, place_and_check
from rlhf.models.chat import Fitted, Renderer, Variables
from rlhf.models.hardware import compute_dtype, default_device
from rlhf.models.loading import context_length, load_config, load_tokenizer, shared_tokenizer
from rlhf.models.lora import add_adapters
from rlhf.models.memory import token_budget
from rlhf.models.placement import Placement
from rlhf.models.policy import Critic
from rlhf.recipe.paths import model_in
from rlhf.recipe.schema import ChatSettings, PolicyRecipe, Precision

# The section of a saved model's config.json that holds `offset`, `temperature` and `chat`.
CONFIG_KEY = "rlhf"


@dataclass(frozen=True)
class RewardRenderer:
    """How a reward model sees text, which needs none of its weights."""

    name: str
    renderer: Renderer
    max_tokens: int
    saved: dict[str, Any]
    """What training here put in its config."""

    @property
    def offset(self) -> float:
        return self.saved.get("offset", 0.0)

    @property
    def temperature(self) -> float:
        return self.saved.get("temperature", 1.0)

    @classmethod
    def of(cls, name: str, chat: ChatSettings | None = None) -> "RewardRenderer":
        """By default, with the chat settings that the model was trained with."""
        config, tokenizer = load_config(name), (shared_tokenizer if chat is None else load_tokenizer)(name)
        saved, is_training = getattr(config, CONFIG_KEY, {}), chat is not None
        trained_with = ChatSettings(**saved.get("chat", {}))
        chat = chat or trained_with
        if chat.text_pair is None:
            is_pair = trained_with.text_pair if saved else _takes_pairs(config, tokenizer, is_training)
            chat = chat.model_copy(update={"text_pair": bool(is_pair)})
        return cls(name, Renderer(tokenizer, chat, scoring=True), context_length(config, tokenizer), saved)


def _takes_pairs(config: Any, tokenizer: PreTrainedTokenizerBase, is_training: bool) -> bool:
    """Whether it is an encoder with a separator, and no classifier of single texts, such as for sentiment."""
    has_separator = tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add()
    compares_texts = config.num_labels == 1 or "entailment" in str(config.id2label).lower()
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_encoder and has_separator and (is_training or compares_texts)


class RewardModel:
    """A trained reward model, or any sequence classifier. Open one with `RewardModel.load`."""

    def __init__(
        self, name: str, placement: Placement, label: str | int | None = None, tokens: int | None = None
    ) -> None:
        """`tokens` is the budget of a micro-batch."""
        name = model_in(name)
        view = RewardRenderer.of(name)
        built = build_model(Classifier(name, view.max_tokens, label), placement)
        self.scorer, placement = built.module, built.placement
        tokens = tokens or token_budget(self.scorer.model.config, placement.dtype, placement.device)
        self.scorer.budget = TokenBudget(tokens, may_shrink=not placement.sharded)
        self.renderer, self.max_tokens = view.renderer, view.max_tokens
        self.offset, self.temperature = view.offset, view.temperature
        """RL's reward is (score − offset)/temperature. `score` applies neither."""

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

    def score(
        self,
        prompts: Sequence[Prompt | None],
        completions: Sequence[Completion],
        template_kwargs: Variables | None = None,
    ) -> list[float]:
        """The raw logit for each completion's answer. Prompts and completions are strings or messages.

        `template_kwargs` are variables for the chat template, such as `tools`.
        """
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise UserError("score takes a list of prompts and an equally long list of completions.")
        fits = self.fit(
            [_standard(prompt or "", "prompts") for prompt in prompts],
            [[_standard(completion, "completions")] for completion in completions],
            [template_kwargs or {}] * len(prompts),
        )
        if None in fits:
            raise UserError(f"Text {fits.index(None)} is longer than the model's {self.max_tokens} tokens.")
        return [scores[0] for scores in self.score_fitted(fits) if scores is not None]

    def probability(self, score: float, other_score: float) -> float:
        """The calibrated probability that the completion with `score` is preferred."""
        return (1 + math.tanh((score - other_score) / self.temperature / 2)) / 2  # σ, without overflow.

    def fit(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[list[Completion]],
        template_kwargs: Sequence[Variables] = (),
        keep_reasoning: bool = False,
    ) -> list[Fitted | None]:
        """The ids of each prompt's completions, or None where they do not fit even with fewer turns.

        As in RL, a completion counts without its reasoning, unless `keep_reasoning`.
        """
        rows = zip(prompts, completions, template_kwargs or [{}] * len(prompts), strict=True)
        return [
            self.renderer.completions(prompt, texts, self.max_tokens, kwargs, keep_reasoning)
            for prompt, texts, kwargs in rows
        ]

    def score_fitted(self, fits: Sequence[Fitted | None]) -> list[list[float] | None]:
        texts = [ids for fit in fits if fit for ids in fit.ids]
        scores = iter(self.scorer.score_all(texts).tolist())
        return [[next(scores) for _ in fit.ids] if fit else None for fit in fits]


def _standard(text: Any, argument: str) -> Prompt:
    """A string, or messages in any form that a data file may have."""
    if isinstance(text, str):
        return text
    if not (isinstance(text, list) and text and all(isinstance(turn, dict) for turn in text)):
        raise UserError(f"A prompt or completion must be a string or a list of messages, not {text!r}.")
    return MessageReader("score").messages(text, argument)


def critic_from_reward(
    recipe: PolicyRecipe, tokenizer: PreTrainedTokenizerBase, placement: Placement
) -> Critic:
    """A trainable copy of the first reward model, with its weight and calibration in the head."""
    name, reward = next((reward.model, reward) for reward in recipe.rewards if reward.model)
    # Loaded anew, since the copy that scores is frozen and may be rounded.
    view = RewardRenderer.of(model_in(name))
    source = Classifier(view.name, view.max_tokens, reward.label)
    scorer, _ = source.load(keep_adapter=False, in_fp32=placement.loads_in_fp32)
    scorer.requires_grad_(True)
    if scorer.backbone is not None and recipe.lora:
        add_adapters(scorer.backbone.layers, recipe.lora)
    place_and_check(source, scorer, placement)
    backbone = scorer.backbone if scorer.model.config.num_labels == 1 else None
    if backbone is None or not tokenizer.get_vocab().items() <= view.renderer.tokenizer.get_vocab().items():
        raise UserError(
            f"critic_init: reward needs a decoder with the policy's tokenizer and one output, "
            f"and {name} is not one. Set critic_init to policy."
        )
    head, weight = scorer.model.score, reward.weight / view.temperature
    bias = (0.0 if head.bias is None else float(head.bias)) - view.offset
    return Critic(weight * head.weight.float(), weight * bias, backbone)
