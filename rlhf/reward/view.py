"""How a reward model sees text, which needs none of its weights."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.lm.loading import context_length, load_tokenizer
from rlhf.lm.rendering import Renderer
from rlhf.recipe.schema import ChatSettings

# The section of a saved model's config.json that holds `offset`, `temperature` and `chat`.
CONFIG_KEY = "rlhf"


@dataclass(frozen=True)
class RewardView:
    name: str
    renderer: Renderer
    max_tokens: int

    @classmethod
    def of(cls, name: str, config: Any, chat: ChatSettings | None = None) -> "RewardView":
        """By default, with the chat settings that the model was trained with."""
        tokenizer = load_tokenizer(name)
        chat = chat or ChatSettings(**getattr(config, CONFIG_KEY, {}).get("chat", {}))
        return cls(name, Renderer(tokenizer, chat), context_length(config, tokenizer))


def model_in(path: str | os.PathLike[str]) -> str:
    """A run's folder stands for its model."""
    return str(Path(path, "model")) if Path(path, "model", "config.json").exists() else str(path)
