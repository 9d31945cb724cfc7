"""Sampling from a sharded policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from rlhf.core.budget import Budget
from rlhf.core.sharding import gathered
from rlhf.lm.copies import Skeleton
from rlhf.lm.language_model import LanguageModel
from rlhf.lm.packing import Ids
from rlhf.lm.placement import Placement
from rlhf.lm.replies import Replies
from rlhf.lm.sampler import build_sampler
from rlhf.lm.stops import StopStrings


@dataclass
class GatheringSampler:
    """Each process gathers one whole copy, so that no token waits for another process."""

    skeleton: Skeleton[LanguageModel]
    placement: Placement
    stop_ids: Sequence[int]
    budget: Budget
    stops: StopStrings

    def sample(self, prompts: list[Ids], uniforms: Tensor, keep_states: bool = False) -> Replies:
        with self.skeleton.filled(
            partial(gathered, dtype=self.placement.dtype), self.placement.device
        ) as model:
            sampler = build_sampler(model, self.stop_ids, self.budget, self.stops)
            return sampler.sample(prompts, uniforms, keep_states)
