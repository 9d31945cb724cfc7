"""From prompts to a rollout: sample, score, and add the critic's and the reference's view."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.core.distributed import own_share
from rlhf.core.rollout import Rollout
from rlhf.data.rows import Completion, PromptRow, Score
from rlhf.lm.language_model import Episodes, LanguageModel, spread
from rlhf.lm.packing import Ids
from rlhf.lm.policy import TokenPolicy
from rlhf.lm.rendering import Renderer
from rlhf.lm.replies import Replies, Sampler, random_streams
from rlhf.recipe.schema import GenerationSettings


@dataclass(frozen=True)
class RenderedPrompt:
    row: PromptRow
    ids: Ids
    number: int
    """The same on every process and in every step."""


@dataclass
class Collector:
    policy: TokenPolicy
    reference: LanguageModel | None
    sampler: Sampler
    renderer: Renderer
    reward: Callable[[list[Completion]], list[Score]]
    settings: GenerationSettings

    @torch.no_grad()
    def collect(
        self, batch: Sequence[RenderedPrompt], seed: Sequence[int]
    ) -> tuple[Rollout, list[tuple[Completion, Score]]]:
        """This process's share of `batch`, which lists the prompts of all processes."""
        places = own_share(len(batch))
        prompts = [batch[place] for place in places]
        prompt_ids = [prompt.ids for prompt in prompts]
        replies = self.sampler.sample(prompt_ids, random_streams(seed, places, self.settings.max_new_tokens))
        texts = map(self.renderer.decode_reply, prompt_ids, replies.without_stops)
        rows = [prompt.row for prompt in prompts]
        completions = list(map(Completion, rows, texts, replies.ids, replies.finished))
        scores = self.reward(completions) if completions else []

        episodes = Episodes(prompt_ids, replies.ids)
        device = replies.log_prob.device
        lengths = torch.tensor([len(ids) for ids in replies.ids], dtype=torch.long, device=device)
        time = torch.arange(self.settings.max_new_tokens, device=device)
        mask, ends = time < lengths[:, None], time == lengths[:, None] - 1
        rewards, weights = self._apply_truncation_rule(scores, replies.finished)
        rollout = Rollout(
            data=episodes,
            places=lengths.new_tensor(places),
            prompt_ids=lengths.new_tensor([prompt.number for prompt in prompts]),
            weights=weights.to(device),
            lengths=lengths,
            action_mask=mask,
            rewards=rewards.to(device)[:, None] * ends,
            ends=ends,
            bootstrap=torch.zeros_like(replies.log_prob),  # A reply that was cut off is terminal too.
            values=self._values(episodes, replies, mask),
            sampler_log_prob=replies.log_prob,
        )
        if self.reference is not None:
            rollout.reference_log_prob = self._by_micro_batch(self.reference.log_prob, episodes, mask)
        if replies.states is not None and replies.states.dtype == torch.float32:
            # In fp32 the decode loop and the learner agree to rounding, which saves the learner a pass.
            rollout.log_prob, rollout.distribution = replies.log_prob, replies.states
        return rollout, list(zip(completions, scores, strict=True))

    def _apply_truncation_rule(self, scores: list[Score], finished: list[bool]) -> tuple[Tensor, Tensor]:
        """Each row's reward and weight, both [batch]."""
        rewards = torch.tensor([score.total or 0.0 for score in scores])
        weights = torch.tensor([float(score.total is not None) for score in scores])
        cut_off = ~torch.tensor(finished, dtype=torch.bool)
        if self.settings.truncated == "penalise":
            rewards[cut_off] -= self.settings.truncation_penalty
        elif self.settings.truncated == "mask":
            weights[cut_off] = 0
        return rewards, weights

    def _values(self, episodes: Episodes, replies: Replies, mask: Tensor) -> Tensor | None:
        """[batch, time] A shared critic reads the states that sampling kept."""
        critic, trunk = self.policy.critic, self.policy.model.trunk
        if critic is None:
            return None
        if critic.trunk is not None:
            return self._by_micro_batch(lambda part: critic(part, None), episodes, mask)
        if replies.states is None:
            return self._by_micro_batch(lambda part: critic(part, trunk(*part.contexts())), episodes, mask)
        return spread(critic(episodes, replies.states[mask]), mask)

    def _by_micro_batch(
        self, by_action: Callable[[Episodes], Tensor], episodes: Episodes, mask: Tensor
    ) -> Tensor:
        """[batch, time] from a function that gives [actions]."""
        result = torch.zeros_like(mask, dtype=torch.float32)
        for rows in episodes.split(self.policy.token_budget, self.policy.model.trunk):
            result[rows] = spread(by_action(episodes[rows]), mask[rows])
        return result
