"""From prompts to a rollout, in three steps: run episodes, score them, and annotate them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import torch
from torch import Tensor

from rlhf.core.rollout import Rollout
from rlhf.models.backbone import Backbone
from rlhf.models.language_model import LanguageModel, TokenBatch, scatter_actions
from rlhf.models.packing import common_length
from rlhf.models.policy import TokenPolicy
from rlhf.parallel.collectives import balance_by_tokens, gather, process_count
from rlhf.recipe.schema import GenerationSettings
from rlhf.rollouts.episode import Episode, Score, TokenizedPrompt
from rlhf.rollouts.sampler import Request, Sampler, StopCriteria


@dataclass
class Collector:
    """Every process makes each call, and works on its own shard of the batch."""

    policy: TokenPolicy
    reference: LanguageModel | None
    sampler: Sampler
    stops: StopCriteria
    reward: Callable[[list[Episode]], list[Score]]
    settings: GenerationSettings
    sampler_matches_learner: bool
    """Whether they agree to rounding, as the decode loop does in fp32. That saves the old policy's pass."""
    needs_distribution: bool
    """Whether the objective takes the exact KL to the old policy."""

    def collect(
        self, prompts: Sequence[TokenizedPrompt], seed: Sequence[int]
    ) -> tuple[Rollout, list[Episode]]:
        """All three steps."""
        self.score(episodes := self.run(prompts, seed))
        return self.annotate(episodes), episodes

    @torch.no_grad()
    def run(self, prompts: Sequence[TokenizedPrompt], seed: Sequence[int]) -> list[Episode]:
        """This process's episodes. `prompts` lists those of all processes."""
        # What a prompt shares with the one before is computed once.
        ids = [prompt.ids for prompt in prompts]
        costs = [len(this) - common_length(before, this) for before, this in pairwise([[], *ids])]
        limit, critic = self.settings.max_new_tokens, self.policy.critic
        shard = {index: prompts[index] for index in balance_by_tokens([cost + limit for cost in costs])}

        has_shared_critic = critic is not None and critic.backbone is None
        keeps_states = has_shared_critic or (self.sampler_matches_learner and self.needs_distribution)
        episodes = run_episodes(self.sampler, self.stops, shard, limit, seed, keeps_states)
        if has_shared_critic and self.policy.model.owns_decode_loop:
            self._read_values(episodes)
        return _rebalanced(episodes, costs) if process_count() > 1 else episodes

    def score(self, episodes: list[Episode]) -> None:
        for episode, score in zip(episodes, self.reward(episodes), strict=True):
            episode.score = score

    @torch.no_grad()
    def annotate(self, episodes: list[Episode]) -> Rollout:
        """The episodes as [batch, time] tensors, with values and the reference's log-probabilities."""
        tokens, device = token_batch(episodes), self.policy.model.backbone.device
        lengths = torch.tensor(list(map(len, tokens.completions)), dtype=torch.long, device=device)
        time = torch.arange(self.settings.max_new_tokens, device=device)
        is_action = lengths.new_tensor(list(chain(*(episode.action_mask for episode in episodes)))).bool()
        mask = scatter_actions(is_action, time < lengths[:, None])
        ends = time == (mask * time).amax(dim=1, keepdim=True)
        rewards, weights = self._rewards_and_weights(episodes)
        log_prob = _by_step([episode.log_probs for episode in episodes], mask)

        rollout = Rollout(
            data=tokens,
            indices=lengths.new_tensor([episode.index for episode in episodes]),
            prompt_ids=lengths.new_tensor([episode.prompt.prompt_id for episode in episodes]),
            weights=weights.to(device),
            lengths=lengths,
            action_mask=mask,
            rewards=rewards.to(device)[:, None] * ends,
            ends=ends,
            bootstrap=torch.zeros_like(log_prob),  # A truncated completion is terminal too.
            values=self._values(episodes, tokens, mask),
            sampler_log_prob=log_prob,
        )
        if (reference := self.reference) is not None:
            rollout.reference_log_prob = self._forward(reference.log_prob, reference.backbone, tokens, mask)
        if self.sampler_matches_learner:
            rollout.log_prob = log_prob
            if self.needs_distribution and (states := _hidden_states(episodes)) is not None:
                rollout.distribution = scatter_actions(states, mask)
        return rollout

    def _read_values(self, episodes: list[Episode]) -> None:
        """From the sampler's hidden states, which are too large to send to another process."""
        critic, backbone, states = self.policy.critic, self.policy.model.backbone, _hidden_states(episodes)
        assert critic is not None
        # A process without episodes must still make the pass, if the critic is sharded.
        given = torch.zeros(0, critic.weight.shape[1], device=backbone.device) if states is None else states
        values = iter(backbone.passes.run(lambda: critic.read(given)).tolist())
        for episode in episodes:
            episode.values = [next(values) for _ in episode.log_probs]

    def _rewards_and_weights(self, episodes: list[Episode]) -> tuple[Tensor, Tensor]:
        """Both [batch], by the rule in `generation.truncated`."""
        rewards = torch.tensor([episode.score.total or 0.0 for episode in episodes])
        weights = torch.tensor([float(episode.score.total is not None) for episode in episodes])
        truncated = torch.tensor([not episode.finished for episode in episodes], dtype=torch.bool)
        if self.settings.truncated == "penalise":
            rewards[truncated] -= self.settings.truncation_penalty
        elif self.settings.truncated == "mask":
            weights[truncated] = 0
        return rewards, weights

    def _values(self, episodes: list[Episode], tokens: TokenBatch, mask: Tensor) -> Tensor | None:
        """[batch, time]"""
        if (critic := self.policy.critic) is None:
            return None
        if all(gather([all(episode.values is not None for episode in episodes)])):
            return _by_step([episode.values or [] for episode in episodes], mask)
        backbone = critic.backbone or self.policy.model.backbone
        return self._forward(lambda part: critic.read(part.states(backbone)), backbone, tokens, mask)

    def _forward(
        self, by_action: Callable[[TokenBatch], Tensor], backbone: Backbone, tokens: TokenBatch, mask: Tensor
    ) -> Tensor:
        """[batch, time] from a function that runs `backbone` on a micro-batch and gives [actions]."""
        budget, result = self.policy.budget, torch.zeros_like(mask, dtype=torch.float32)

        def run(part: TokenBatch) -> Tensor:
            return backbone.passes.run(lambda: by_action(part))

        def fill() -> None:
            for rows in tokens.split(budget.tokens, backbone, idle=run):
                result[rows] = scatter_actions(run(tokens[rows]), mask[rows])

        budget.retrying(fill)
        return result


def run_episodes(
    sampler: Sampler,
    stops: StopCriteria,
    prompts: dict[int, TokenizedPrompt],
    max_new_tokens: int,
    seed: Sequence[int],
    hidden_states: bool = False,
) -> list[Episode]:
    """One episode of one turn for each prompt. `prompts` is by index, which picks the random stream."""
    requests = [Request(prompt.ids, max_new_tokens, [*seed, index]) for index, prompt in prompts.items()]
    generations = sampler.generate(requests, hidden_states)
    episodes = []
    for (index, prompt), generation in zip(prompts.items(), generations, strict=True):
        text, length = stops.text(prompt.ids, generation.ids), len(generation.ids)
        episodes.append(
            Episode(
                prompt,
                index,
                completion_ids=generation.ids,
                action_mask=[True] * length,
                log_probs=generation.log_probs,
                policy_versions=[generation.policy_version] * length,
                finish_reason=generation.finish_reason,
                text=text,
                answer=stops.renderer.answer(prompt.ids, text),
                hidden_states=generation.hidden_states,
            )
        )
    return episodes


def token_batch(episodes: Sequence[Episode]) -> TokenBatch:
    return TokenBatch(
        [episode.prompt.ids for episode in episodes],
        [episode.completion_ids for episode in episodes],
        [episode.action_mask for episode in episodes],
    )


def _by_step(by_episode: list[list[float]], mask: Tensor) -> Tensor:
    """[batch, time] from a number for each action."""
    return scatter_actions(torch.tensor(list(chain(*by_episode)), device=mask.device), mask)


def _hidden_states(episodes: list[Episode]) -> Tensor | None:
    """[actions, width], if every episode has them."""
    states = [episode.hidden_states for episode in episodes if episode.hidden_states is not None]
    return torch.cat(states) if states and len(states) == len(episodes) else None


def _rebalanced(episodes: list[Episode], prompt_costs: list[int]) -> list[Episode]:
    """This process's shard of all processes' episodes, now that their real lengths are known."""
    everyone = gather([replace(episode, hidden_states=None) for episode in episodes])
    costs = [cost + len(episode.completion_ids) for cost, episode in zip(prompt_costs, everyone, strict=True)]
    return [everyone[index] for index in balance_by_tokens(costs)]
