"""A language model and its critic, behind the core's `Policy` protocol."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from rlhf.core.budget import Budget
from rlhf.core.policy import Needs, Outputs
from rlhf.core.rollout import Rollout
from rlhf.lm.chunked import OldPolicy, token_statistics
from rlhf.lm.critic import Critic
from rlhf.lm.head import Head
from rlhf.lm.language_model import Episodes, LanguageModel, spread


class TokenPolicy:
    """A rollout's `data` is `Episodes`, and its `distribution` is what the model's head takes."""

    memoryless = False

    def __init__(self, model: LanguageModel, critic: Critic | None, budget: Budget) -> None:
        self.model, self.critic, self.budget = model, critic, budget
        self._run = model.trunk.passes.run
        self._old_head: Head | None = None
        # Sharded, both models sit under one root, and so they share a pass.
        is_apart = critic is not None and critic.trunk is not None and not model.trunk.passes.sharded
        self.value_apart: Callable[[Rollout], Tensor] | None = self._value if is_apart else None

    def split(self, rollout: Rollout, needs: Needs) -> Iterable[Tensor]:
        def idle(episodes: Episodes) -> None:
            outputs = self._run(lambda: self._by_action(episodes, Needs(value=needs.value), None))
            if torch.is_grad_enabled():
                (0 * torch.cat(list(outputs.values())).sum()).backward()

        return rollout.data.split(self.budget.tokens, self.model.trunk, idle)

    @torch.no_grad()
    def mark_old(self) -> None:
        self._old_head = self._run(lambda: self.model.head.snapshot()).centred()

    def __call__(self, batch: Rollout, needs: Needs) -> Outputs:
        mask, old = batch.action_mask, None
        if needs.kl_to_old:
            assert self._old_head is not None and batch.distribution is not None
            old = OldPolicy(self._old_head, batch.distribution[mask], needs.kl_to_old)
        outputs = self._run(lambda: self._by_action(batch.data, needs, old))
        return Outputs(**{name: spread(cells, mask) for name, cells in outputs.items()})

    def _value(self, batch: Rollout) -> Tensor:
        assert self.critic is not None
        return spread(self.critic(batch.data, policy_states=None), batch.action_mask)

    def _by_action(self, episodes: Episodes, needs: Needs, old: OldPolicy | None) -> dict[str, Tensor]:
        """The fields of `Outputs` that were asked for, each [actions, …]."""
        states, features = self.model(episodes)
        tokens = token_statistics(
            self.model.head, features, episodes.actions(features.device), needs.entropy, old
        )
        outputs = {
            "log_prob": tokens.log_prob,
            "value": self.critic(episodes, states) if needs.value and self.critic else None,
            "entropy": tokens.entropy if needs.entropy else None,
            "kl_to_old": tokens.kl if old else None,
            "distribution": features.detach() if needs.distribution else None,
        }
        return {name: cells for name, cells in outputs.items() if cells is not None}
