"""The keys under `data`."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from rlhf.core.settings import Settings


class ReadingSettings(Settings):
    columns: dict[str, str | None] = Field(default_factory=dict)
    """Your own column names, as in `{prompt: ask, chosen: good, rejected: bad}`."""
    encoding: str = "utf-8"
    """The encoding of text files, such as `cp1252` or `utf-16`."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    train_split: str | None = None
    """The split to train on, in a Hub or saved data set. The default is `train`."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"there is no encoding called {name}") from None
        return codecs.lookup(name).name


class DataSettings(ReadingSettings):
    train: str | None = None
    """The training rows: a file, a folder, or a Hub data set."""
    eval: str | None = None
    """Held-out rows, which report the score. Without them, a share of `train` is held out."""
    eval_split: str | None = None
    """The split of `eval`, or else of `train`, to report on. The default is `validation` or `test`."""
    held_out: float = Field(0.05, ge=0, lt=1)
    """That share. Rows are picked by a hash of the prompt, so every stage holds out the same ones."""
    split_by: str | None = None
    """A column to hash in place of the prompt, such as a topic or an author."""
    max_eval_rows: int = Field(2000, ge=1)
    """Evaluation uses at most this many of the held-out rows."""


class TieSettings(ReadingSettings):
    ties: Literal["drop", "soft"] = "drop"
    """A tie is left out, or trained toward a probability of ½."""


class PairDataSettings(DataSettings, TieSettings):
    max_tokens: int = Field(1024, ge=1)
    """The limit for a prompt with its completion, unless the model's is lower. The oldest turns go first."""
    validation: str | None = None
    """Pairs that pick the best model and calibrate it. Without them, a share of `train` is set aside."""
    validation_share: float = Field(0.05, ge=0, lt=1)
    """That share, held within 50 to 2,000 pairs. At 0, or with under 300 pairs, none are set aside."""


class PromptDataSettings(DataSettings):
    max_eval_rows: int = Field(128, ge=1)
    """Evaluation uses at most this many of the held-out rows."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """The limit for a prompt, unless the model's is lower. The oldest turns go first."""


class ExampleDataSettings(DataSettings):
    max_eval_rows: int = Field(256, ge=1)
    """Evaluation uses at most this many of the held-out rows."""
    max_tokens: int = Field(1024, ge=1)
    """The limit for a prompt with its completion, unless the model's is lower. The oldest turns go first."""


class SftDataSettings(ExampleDataSettings):
    """The keys under `data` for SFT."""

    shuffle_by: Literal["dialogue", "turn"] = "dialogue"
    """A dialogue's assistant turns stay together, so that they share a pass, or are shuffled one by one."""
