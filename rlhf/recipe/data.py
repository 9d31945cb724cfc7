"""The keys under `data`."""

import codecs
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf.core.settings import Settings

Columns = dict[str, str | list[str] | None]
Vote = bool | int | float | str


def plain_vote(vote: Any) -> str:
    """One spelling for 1, 1.0 and " 1", and for any case."""
    text = str(vote).strip().lower()
    try:
        return f"{float(text.replace(',', '.')):zg}"
    except ValueError:
        return text


class VoteSettings(Settings):
    """How annotators' votes between `response_a` and `response_b` are written."""

    columns: list[str] = Field(min_length=1)
    """The columns that hold votes. The side with more votes wins, and a blank is no vote."""
    a: list[Vote] = Field(min_length=1)
    """The value, or values, of a vote for `response_a`."""
    b: list[Vote] = Field(min_length=1)
    """Those of a vote for `response_b`."""
    tie: list[Vote] = Field(default_factory=list)
    """Those of a vote for neither."""

    @field_validator("columns", "a", "b", "tie", mode="before")
    @classmethod
    def _one_is_a_list(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [] if given is None else [given]

    @model_validator(mode="after")
    def _votes_differ(self) -> Self:
        if len(self.sides) < sum(len(set(map(plain_vote, votes))) for votes in (self.a, self.b, self.tie)):
            raise ValueError("a, b and tie must be different values")
        return self

    @property
    def sides(self) -> dict[str, int]:
        """For each vote, 0 for a, 1 for b and 2 for a tie."""
        return {
            plain_vote(vote): side for side, votes in enumerate((self.a, self.b, self.tie)) for vote in votes
        }


class ReadingSettings(Settings):
    """How a source's rows are read."""

    columns: Columns = Field(default_factory=dict)
    """Your column names, as in `{prompt: ask, chosen: good}`. A list joins columns; `null` ignores one."""
    votes: VoteSettings | None = None
    """Who won between `response_a` and `response_b`, as in `{columns: [v1, v2], a: 1, b: 2, tie: 0}`."""
    encoding: str = "utf-8"
    """The encoding of text files, such as `cp1252` or `utf-16`."""
    strict: bool = True
    """With `false`, an ambiguous column is ignored and listed, and a bad row is left out and counted."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    train_split: str | None = None
    """The split to train on, in a Hub or saved data set, or a workbook's sheet. The default is `train`."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"there is no encoding called {name}") from None
        return codecs.lookup(name).name


class DataSettings(ReadingSettings):
    """The keys under `data` that every task has."""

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
    """Evaluation uses a fixed sample of at most this many held-out rows."""


class TieSettings(ReadingSettings):
    """How pairs are read."""

    ties: Literal["drop", "soft"] = "drop"
    """A tie is left out, or trained toward a probability of ½."""


class PairDataSettings(DataSettings, TieSettings):
    """The keys under `data` for a reward model."""

    max_tokens: int = Field(1024, ge=1)
    """The limit for a prompt with its completion, unless the model's is lower. The oldest turns go first."""
    validation: str | None = None
    """Rows that pick the best model and calibrate it. Without them, a share of `train` is set aside."""
    validation_share: float = Field(0.05, ge=0, lt=1)
    """That share, held within 50 to 2,000 rows. At 0, or with under 300 rows, none are set aside."""


class PromptDataSettings(DataSettings):
    """The keys under `data` for RL."""

    max_eval_rows: int = Field(128, ge=1)
    """Evaluation uses a fixed sample of at most this many held-out rows."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """The limit for a prompt, unless the model's is lower. The oldest turns go first."""


class ExampleDataSettings(DataSettings):
    """The keys under `data` for DPO, which SFT has too."""

    max_eval_rows: int = Field(256, ge=1)
    """Evaluation uses a fixed sample of at most this many held-out rows."""
    max_tokens: int = Field(1024, ge=1)
    """The limit for a prompt with its completion, unless the model's is lower. The oldest turns go first."""


class SftDataSettings(ExampleDataSettings):
    """The keys under `data` for SFT."""

    shuffle_by: Literal["dialogue", "turn"] = "dialogue"
    """A dialogue's assistant turns stay together, so that they share a pass, or are shuffled one by one."""
    min_rating: float | None = None
    """With a `rating` column, the lowest rating to train on."""
