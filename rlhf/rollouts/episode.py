"""An episode: a prompt, the tokens that the policy sampled, and its rewards. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from rlhf.data.rows import Message, PromptRow, as_messages

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenizedPrompt:
    """A row of the data, with the ids that the policy continues."""

    row: PromptRow
    ids: list[int]
    prompt_id: int = 0
    """Equal for equal prompts, on every process and in every step. Groups go by it."""


@dataclass(frozen=True, slots=True)
class Score:
    """An episode's reward, and each reward's part in it before weighting."""

    total: float | None
    """None leaves the episode out of baselines and the loss."""
    parts: dict[str, float | None]
    metrics: dict[str, float | None] = field(default_factory=dict)
    """What reward functions gave `log_metric` for the episode's batch."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What they gave `log_extra` for this episode."""


@dataclass
class Episode:
    """One run of the policy from a prompt. A single completion is an episode of one turn."""

    prompt: TokenizedPrompt
    index: int
    """Its index in the batch of all processes."""
    completion_ids: list[int]
    """All tokens after the prompt, exactly as they were sampled or inserted. A stop token is among them."""
    action_mask: list[bool]
    """For each of `completion_ids`, whether the policy sampled it."""
    log_probs: list[float]
    """For each action, by the sampler."""
    policy_versions: list[int]
    """For each action, the number of steps that the sampler's weights had taken."""
    finish_reason: FinishReason
    text: str
    """The completion as written, without its stop token or stop string."""
    answer: str | None
    """The part of `text` that verifiers, judges and reward models score. None if there is no answer."""
    score: Score = field(default_factory=lambda: Score(None, {}))
    """`Collector.score` fills it in."""
    hidden_states: "Tensor | None" = None
    """[actions, width] What each action was drawn from, if the sampler kept it. It saves a forward pass."""
    values: list[float] | None = None
    """For each action, if a shared critic has read them from those states."""

    @property
    def row(self) -> PromptRow:
        return self.prompt.row

    @property
    def finished(self) -> bool:
        """False if the length limit truncated it."""
        return self.finish_reason == "stop"

    def scored_text(self, include_reasoning: bool = False) -> str | None:
        """What a verifier, judge or reward model reads. Reasoning with nothing after it is no answer."""
        if include_reasoning or self.answer == self.text:
            return self.text
        return self.answer if self.answer and self.answer.strip() else None

    @property
    def messages(self) -> list[Message]:
        """The turns after the prompt."""
        return as_messages(self.text, "assistant")
