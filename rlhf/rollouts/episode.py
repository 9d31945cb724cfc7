"""An episode: a prompt, the tokens that the policy sampled, and its rewards. Nothing here imports torch."""

from dataclasses import dataclass

from rlhf.data.rows import PromptRow


@dataclass(frozen=True, slots=True)
class Episode:
    """A completion that the policy wrote."""

    row: PromptRow
    text: str
    """As written, less only the stop token."""
    ids: list[int]
    finished: bool
    """False if the length limit cut it off."""


@dataclass(frozen=True, slots=True)
class Score:
    total: float | None
    """None leaves the completion out of baselines and loss."""
    parts: dict[str, float | None]
