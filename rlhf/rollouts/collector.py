"""From prompts to a rollout: sample, score, and add the critic's and the reference's view."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import torch
from torch import Tensor

from rlhf.core.rollout import Rollout
from rlhf.data.rows import PromptRow
from rlhf.models.backbone import Backbone
from rlhf.models.language_model import LanguageModel, TokenBatch, spread
from rlhf.models.packing import Ids, common_length
from rlhf.models.policy import TokenPolicy
from rlhf.parallel.collectives import balance_by_tokens, gather, process_count
from rlhf.recipe.schema import GenerationSettings
from rlhf.rollouts.episode import Episode, Score
from rlhf.rollouts.sampler import Generations, Sampler, StopStrings, random_streams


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
    reward: Callable[[list[Episode]], list[Score]]
    settings: GenerationSettings
    agrees: bool
    """Whether sampler and learner agree to rounding, as the decode loop does in fp32. That saves a pass."""
    needs_distribution: bool

    @torch.no_grad()
    def collect(
        self, batch: Sequence[RenderedPrompt], seed: Sequence[int]
    ) -> tuple[Rollout, list[tuple[Episode, Score]]]:
        """This process's share of `batch`, which lists the prompts of all processes."""
        prompt_costs = _prompt_costs(batch)
        indices = balance_by_tokens([cost + self.settings.max_new_tokens for cost in prompt_costs])
        completions, values = self._sample([batch[index].ids for index in indices], seed, indices)
        if process_count() > 1:
            indices, completions, values = _shared_by_length(prompt_costs, completions, values)
        prompts = [batch[index] for index in indices]
        prompt_ids = [prompt.ids for prompt in prompts]
        completions, texts = self.stops.finish(prompt_ids, completions)
        rows = [prompt.row for prompt in prompts]
        finished = list(map(Episode, rows, texts, completions.ids, completions.finished))
        scores = self.reward(finished)

        episodes = TokenBatch(prompt_ids, completions.ids)
        device = completions.log_prob.device
        lengths = torch.tensor([len(ids) for ids in completions.ids], dtype=torch.long, device=device)
        time = torch.arange(self.settings.max_new_tokens, device=device)
        mask, ends = time < lengths[:, None], time == lengths[:, None] - 1
        rewards, weights = self._apply_truncation_rule(scores, completions.finished)
        rollout = Rollout(
            data=episodes,
            indices=lengths.new_tensor(indices),
            prompt_ids=lengths.new_tensor([prompt.number for prompt in prompts]),
            weights=weights.to(device),
            lengths=lengths,
            action_mask=mask,
            rewards=rewards.to(device)[:, None] * ends,
            ends=ends,
            bootstrap=torch.zeros_like(
                completions.log_prob
            ),  # A completion that was truncated is terminal too.
            values=self._values(episodes, mask) if values is None else values,
            sampler_log_prob=completions.log_prob,
        )
        if self.reference is not None:
            reference = self.reference
            rollout.reference_log_prob = self._by_micro_batch(
                reference.log_prob, reference.backbone, episodes, mask
            )
        if self.agrees:
            rollout.log_prob, rollout.distribution = completions.log_prob, completions.states
        return rollout, list(zip(finished, scores, strict=True))

    def _sample(
        self, prompts: list[Ids], seed: Sequence[int], indices: range
    ) -> tuple[Generations, Tensor | None]:
        """The completions and, if a shared critic can read the sampler's states, values [batch, time]."""
        uniforms = random_streams(seed, indices, self.settings.max_new_tokens)
        critic = self.policy.critic
        is_shared = critic is not None and critic.backbone is None
        keep_states = is_shared or (self.agrees and self.needs_distribution)
        completions = self.policy.budget.retrying(lambda: self.sampler.sample(prompts, uniforms, keep_states))
        if critic is None or not is_shared or (states := completions.states) is None:
            return completions, None
        return completions, self.policy.model.backbone.passes.run(lambda: critic.read(states))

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

    def _values(self, episodes: TokenBatch, mask: Tensor) -> Tensor | None:
        """[batch, time]"""
        critic, backbone = self.policy.critic, self.policy.model.backbone
        if critic is None:
            return None
        backbone = critic.backbone or backbone
        return self._by_micro_batch(
            lambda part: critic.read(backbone(*part.contexts())), backbone, episodes, mask
        )

    def _by_micro_batch(
        self,
        by_action: Callable[[TokenBatch], Tensor],
        backbone: Backbone,
        episodes: TokenBatch,
        mask: Tensor,
    ) -> Tensor:
        """[batch, time] from a function that runs `backbone` and gives [actions]."""
        budget, result = self.policy.budget, torch.zeros_like(mask, dtype=torch.float32)

        def run(part: TokenBatch) -> Tensor:
            return backbone.passes.run(lambda: by_action(part))

        def fill() -> None:
            for rows in episodes.split(budget.tokens, backbone, idle=run):
                result[rows] = spread(run(episodes[rows]), mask[rows])

        budget.retrying(fill)
        return result


def _prompt_costs(batch: Sequence[RenderedPrompt]) -> list[int]:
    """In tokens. What a prompt shares with the one before is computed once."""
    ids = [prompt.ids for prompt in batch]
    return [len(own) - common_length(before, own) for before, own in pairwise([[], *ids])]


def _shared_by_length(
    prompt_costs: list[int], completions: Generations, values: Tensor | None
) -> tuple[range, Generations, Tensor | None]:
    """All processes' completions, dealt again by their real lengths. The states are too large to send."""
    own = (
        completions.ids,
        completions.finished,
        completions.log_prob.cpu(),
        None if values is None else values.cpu(),
    )
    by_process = list(zip(*gather([own]), strict=True))
    ids, finished = (list(chain(*shares)) for shares in by_process[:2])
    indices = balance_by_tokens(
        [cost + len(completion) for cost, completion in zip(prompt_costs, ids, strict=True)]
    )
    rows = slice(indices.start, indices.stop)

    def pick(shares: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(shares)[rows].to(completions.log_prob.device)

    dealt = Generations(ids[rows], finished[rows], pick(by_process[2]), states=None)
    return indices, dealt, None if values is None else pick(by_process[3])
