"""A language model and its critic, behind the core's `Policy` protocol."""

from torch import Tensor, nn

from rlhf.core.policy import Needs, Outputs
from rlhf.core.rollout import Rollout
from rlhf.lm.chunked import OldPolicy, token_statistics
from rlhf.lm.critic import Critic
from rlhf.lm.head import Head
from rlhf.lm.language_model import Episodes, LanguageModel, spread


class TokenPolicy(nn.Module):
    """A rollout's `data` is `Episodes`, and its `distribution` is what the model's head takes."""

    memoryless = False

    def __init__(self, model: LanguageModel, critic: Critic | None, token_budget: int) -> None:
        super().__init__()
        self.model = model
        self.critic = critic
        self.token_budget = token_budget
        self._old_head: Head | None = None

    def split(self, rollout: Rollout) -> list[Tensor]:
        return rollout.data.split(self.token_budget, self.model.trunk)

    def mark_old(self) -> None:
        self._old_head = self.model.head.snapshot().centred()

    def forward(self, batch: Rollout, needs: Needs) -> Outputs:
        episodes: Episodes = batch.data
        mask = batch.action_mask
        states, features = self.model(episodes)
        old = None
        if needs.kl_to_old:
            assert self._old_head is not None and batch.distribution is not None
            old = OldPolicy(self._old_head, batch.distribution[mask], needs.kl_to_old)
        tokens = token_statistics(
            self.model.head, features, episodes.actions(mask.device), needs.entropy, old
        )
        return Outputs(
            log_prob=spread(tokens.log_prob, mask),
            value=spread(self.critic(episodes, states), mask) if needs.value and self.critic else None,
            entropy=spread(tokens.entropy, mask) if needs.entropy else None,
            kl_to_old=spread(tokens.kl, mask) if old else None,
            distribution=spread(features.detach(), mask) if needs.distribution else None,
        )
