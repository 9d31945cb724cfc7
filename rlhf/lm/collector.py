"""From prompts to a rollout: sample, score, and add the critic's and the reference's view."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import torch
from torch import Tensor

from rlhf.core.distributed import gather, process_count, share_by_cost
from rlhf.core.rollout import Rollout
from rlhf.data.rows import Completion, PromptRow, Score
from rlhf.lm.language_model import Episodes, LanguageModel, spread
from rlhf.lm.packing import Ids, common_length
from rlhf.lm.policy import TokenPolicy
from rlhf.lm.replies import Replies, Sampler, random_streams
from rlhf.lm.stops import StopStrings
from rlhf.lm.trunk import Trunk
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
    stops: StopStrings
    reward: Callable[[list[Completion]], list[Score]]
    settings: GenerationSettings
    agrees: bool
    """Whether sampler and learner agree to rounding, as the decode loop does in fp32. That saves a pass."""
    needs_distribution: bool

    @torch.no_grad()
    def collect(
        self, batch: Sequence[RenderedPrompt], seed: Sequence[int]
    ) -> tuple[Rollout, list[tuple[Completion, Score]]]:
        """This process's share of `batch`, which lists the prompts of all processes."""
        prompt_costs = _prompt_costs(batch)
        places = share_by_cost([cost + self.settings.max_new_tokens for cost in prompt_costs])
        replies, values = self._sample([batch[place].ids for place in places], seed, places)
        if process_count() > 1:
            places, replies, values = _shared_by_length(prompt_costs, replies, values)
        prompts = [batch[place] for place in places]
        prompt_ids = [prompt.ids for prompt in prompts]
        replies, texts = self.stops.finish(prompt_ids, replies)
        rows = [prompt.row for prompt in prompts]
        completions = list(map(Completion, rows, texts, replies.ids, replies.finished))
        scores = self.reward(completions)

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
            values=self._values(episodes, mask) if values is None else values,
            sampler_log_prob=replies.log_prob,
        )
        if self.reference is not None:
            reference = self.reference
            rollout.reference_log_prob = self._by_micro_batch(
                reference.log_prob, reference.trunk, episodes, mask
            )
        if self.agrees:
            rollout.log_prob, rollout.distribution = replies.log_prob, replies.states
        return rollout, list(zip(completions, scores, strict=True))

    def _sample(
        self, prompts: list[Ids], seed: Sequence[int], places: range
    ) -> tuple[Replies, Tensor | None]:
        """The replies and, if a shared critic can read the sampler's states, values [batch, time]."""
        uniforms = random_streams(seed, places, self.settings.max_new_tokens)
        critic = self.policy.critic
        is_shared = critic is not None and critic.trunk is None
        keep_states = is_shared or (self.agrees and self.needs_distribution)
        replies = self.policy.budget.retrying(lambda: self.sampler.sample(prompts, uniforms, keep_states))
        if critic is None or not is_shared or (states := replies.states) is None:
            return replies, None
        return replies, self.policy.model.trunk.passes.run(lambda: critic.read(states))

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

    def _values(self, episodes: Episodes, mask: Tensor) -> Tensor | None:
        """[batch, time]"""
        critic, trunk = self.policy.critic, self.policy.model.trunk
        if critic is None:
            return None
        trunk = critic.trunk or trunk
        return self._by_micro_batch(lambda part: critic.read(trunk(*part.contexts())), trunk, episodes, mask)

    def _by_micro_batch(
        self, by_action: Callable[[Episodes], Tensor], trunk: Trunk, episodes: Episodes, mask: Tensor
    ) -> Tensor:
        """[batch, time] from a function that runs `trunk` and gives [actions]."""
        budget, result = self.policy.budget, torch.zeros_like(mask, dtype=torch.float32)

        def run(part: Episodes) -> Tensor:
            return trunk.passes.run(lambda: by_action(part))

        def fill() -> None:
            for rows in episodes.split(budget.tokens, trunk, idle=run):
                result[rows] = spread(run(episodes[rows]), mask[rows])

        budget.retrying(fill)
        return result


def _prompt_costs(batch: Sequence[RenderedPrompt]) -> list[int]:
    """In tokens. What a prompt shares with the one before is computed once."""
    ids = [prompt.ids for prompt in batch]
    return [len(own) - common_length(before, own) for before, own in pairwise([[], *ids])]


def _shared_by_length(
    prompt_costs: list[int], replies: Replies, values: Tensor | None
) -> tuple[range, Replies, Tensor | None]:
    """All processes' replies, dealt again by their real lengths. The states are too large to send."""
    own = (replies.ids, replies.finished, replies.log_prob.cpu(), None if values is None else values.cpu())
    by_process = list(zip(*gather([own]), strict=True))
    ids, finished = (list(chain(*shares)) for shares in by_process[:2])
    places = share_by_cost([cost + len(reply) for cost, reply in zip(prompt_costs, ids, strict=True)])
    rows = slice(places.start, places.stop)

    def pick(shares: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(shares)[rows].to(replies.log_prob.device)

    dealt = Replies(ids[rows], finished[rows], pick(by_process[2]), states=None)
    return places, dealt, None if values is None else pick(by_process[3])
