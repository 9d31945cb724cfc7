"""What `rlhf eval` samples and scores. A key that a policy's recipe also has means the same here."""

from pydantic import Field

from rlhf.core.settings import Settings
from rlhf.recipe.data import PromptDataSettings
from rlhf.recipe.evaluation import EvaluationSettings
from rlhf.recipe.rewards import RewardSettings
from rlhf.recipe.schema import ChatSettings, GenerationSettings, Precision


class EvalRecipe(Settings):
    model: str
    against: str | None = None
    samples: int = Field(8, ge=1, le=256)
    passing: float | None = None
    data: PromptDataSettings = PromptDataSettings()
    rewards: list[RewardSettings] = Field(default_factory=list)
    evaluation: EvaluationSettings = EvaluationSettings()
    chat: ChatSettings = ChatSettings()
    generation: GenerationSettings = GenerationSettings()
    precision: Precision = "auto"
    token_budget: int | None = Field(None, ge=1)
    seed: int = Field(0, ge=0, lt=2**32)

    @property
    def scorers(self) -> dict[str, list[RewardSettings]]:
        """The reward and the judge, where there is one."""
        judge = self.evaluation.judge
        return {
            name: parts for name, parts in (("reward", self.rewards), ("judge", judge and [judge])) if parts
        }

    @property
    def scorer_models(self) -> list[str]:
        return [name for parts in self.scorers.values() for part in parts for name in part.models]
