"""What a policy wrote, as lines for `samples.jsonl` and as metrics."""

import re
from collections.abc import Iterable
from statistics import fmean, pstdev
from typing import Any

from torch import Tensor

from rlhf.core.kl import log_ratio
from rlhf.core.rollout import Rollout
from rlhf.core.statistics import weighted
from rlhf.models.chat import Renderer
from rlhf.rollouts.episode import Episode

Sample = dict[str, Any]

# The toolkit's keys in samples.jsonl and metrics.jsonl, which what a function logs must not replace.
_BUILT_IN = re.compile(
    r"step|split|prompt|completion|rewards?|reward_std|reward/.*|metrics|log_prob|length|repetition|finished"
    r"|dropped|no_answer|judge|entropy|tokens|token_(kl|advantages)|rows|held_out|turns|lr|grad_norm"
    r"|(sample_)?seconds|(skipped_)?updates|(policy_|value_|router_)?loss|clip_fraction|explained_variance"
    r"|(reference|approx|sampler|trust_region)_kl|(reference_kl|trust_region)_coefficient"
)


def describe_samples(rollout: Rollout, episodes: list[Episode]) -> list[Sample]:
    """A line of `samples.jsonl` for each episode."""
    has_reference = rollout.reference_log_prob is not None
    kl = log_ratio(rollout).sum(dim=1).tolist() if has_reference else [None] * len(rollout)
    log_prob = weighted(rollout.sampler_log_prob, rollout.action_mask).sum(dim=1).tolist()
    dropped = (rollout.weights == 0).tolist()
    return [
        {
            "prompt": episode.row.prompt,
            "completion": episode.text,
            "reward": episode.score.total,
            "rewards": episode.score.parts,
            "reference_kl": kl[row],
            "log_prob": log_prob[row],
            "length": len(episode.completion_ids),
            "repetition": repetition(episode.completion_ids),
            "finished": episode.finished,
            "dropped": dropped[row],
        }
        | ({} if episode.answer == episode.text else {"no_answer": episode.scored_text() is None})
        | ({"metrics": _renamed(episode.score.metrics)} if episode.score.metrics else {})
        | _renamed(episode.score.extras)
        for row, episode in enumerate(episodes)
    ]


def _renamed(logged: dict[str, Any]) -> dict[str, Any]:
    return {f"logged/{name}" if _BUILT_IN.fullmatch(name) else name: value for name, value in logged.items()}


def add_tokens(
    samples: list[Sample], rollout: Rollout, renderer: Renderer, first: int, advantages: Tensor | None = None
) -> None:
    """For the `first` rows of the whole batch, what a report shades. `advantages` is [batch, time]."""
    kl = None if rollout.reference_log_prob is None else log_ratio(rollout)
    for row in (rollout.indices < first).nonzero()[:, 0].tolist():
        ids = rollout.data.completions[row]
        samples[row]["tokens"] = renderer.pieces(rollout.data.prompts[row], ids)
        for name, values in (("token_kl", kl), ("token_advantages", advantages)):
            if values is not None:
                samples[row][name] = [round(value, 3) for value in values[row, : len(ids)].tolist()]


def repetition(ids: list[int]) -> float:
    """The share of a completion's token trigrams that repeat an earlier one."""
    triples = list(zip(ids, ids[1:], ids[2:], strict=False))
    return 1 - len(set(triples)) / len(triples) if triples else 0.0


def summarise_samples(samples: list[Sample]) -> dict[str, Any]:
    """`reward` is the weighted sum, before the KL and truncation penalties."""
    rewards = [sample["reward"] for sample in samples if sample["reward"] is not None]
    tokens = sum(sample["length"] for sample in samples)
    parts = {name: _mean(sample["rewards"][name] for sample in samples) for name in samples[0]["rewards"]}
    logged = [sample.get("metrics", {}) for sample in samples]
    no_answer = [sample["no_answer"] for sample in samples if "no_answer" in sample]
    return {
        "reward": _mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        **{f"reward/{name}": value for name, value in parts.items()},
        **{
            key: _mean(sample[key] for sample in samples)
            for key in ("reference_kl", "length", "repetition", "finished", "dropped")
        },
        **({"judge": _mean(sample["judge"] for sample in samples)} if "judge" in samples[0] else {}),
        "entropy": -sum(sample["log_prob"] for sample in samples) / tokens,
        "tokens": tokens,
        **({"no_answer": sum(no_answer) / len(samples)} if no_answer else {}),
        **{name: _mean(metrics.get(name) for metrics in logged) for name in sorted(set().union(*logged))},
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
