"""What a collector hands to the learner."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from rlhf.parallel.collectives import gather, process_index

_BY_STEP = (
    *("action_mask", "rewards", "ends", "bootstrap", "values", "advantages", "returns"),
    *("sampler_log_prob", "reference_log_prob", "log_prob"),
)


@dataclass
class Rollout:
    """This process's rows of experience. An entry outside `action_mask` may hold anything."""

    data: Any
    """The collector's own data, which only the policy opens. `data[rows]` selects rows."""
    indices: Tensor
    """[batch] Each row's index in the batch of all processes."""
    prompt_ids: Tensor
    """[batch] Rows with the same id began from the same prompt, on any process."""
    weights: Tensor
    """[batch] Each row's weight in statistics and losses. 0 drops it."""
    lengths: Tensor
    """[batch] Steps in each row, whether or not the policy acted in them."""
    action_mask: Tensor
    """[batch, time] Where the policy acted."""
    rewards: Tensor
    """[batch, time]"""
    ends: Tensor
    """[batch, time] The last action of an episode, or of the row."""
    bootstrap: Tensor
    """[batch, time] The value of the state after an end: 0 if it is terminal."""
    values: Tensor | None
    """[batch, time] The critic's value of the state in which each action was chosen, if there is a critic."""
    sampler_log_prob: Tensor
    """[batch, time] Each action's log-probability, by the arithmetic that sampled it."""
    reference_log_prob: Tensor | None = None
    """[batch, time] The same under the reference policy, if there is one."""
    log_prob: Tensor | None = None
    """[batch, time] log π_old, by the learner's arithmetic, which fills it in if the collector cannot."""
    distribution: Tensor | None = None
    """[batch, time, features] What rebuilds the collecting policy's distribution. Set with `log_prob`."""
    advantages: Tensor | None = None
    """[batch, time] The learner fills in this and `returns`, from its estimator."""
    returns: Tensor | None = None

    def __post_init__(self) -> None:
        # A stray dimension would broadcast into a wrong loss without any error.
        expected = self.action_mask.shape
        for name in _BY_STEP:
            if (values := getattr(self, name)) is not None and values.shape != expected:
                raise ValueError(f"{name} has shape {tuple(values.shape)}, not {tuple(expected)}")

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: Tensor) -> "Rollout":
        """The rollout of `rows`, a [count] tensor of indices."""
        columns = (getattr(self, field.name) for field in fields(self))
        selected: list[Any] = [None if column is None else column[rows] for column in columns]
        return Rollout(*selected)

    def by_action(self, weights: Tensor) -> "Rollout":
        """A row of one step for each action, with its entry of `weights`. `data` must be [batch, time, …]."""
        rows, steps = self.action_mask.nonzero(as_tuple=True)
        columns = {name: getattr(self, name) for name in ("data", "distribution", *_BY_STEP)}
        values = {name: column[rows, steps, None] for name, column in columns.items() if column is not None}
        return replace(
            self,
            **values,
            indices=sum(gather([len(rows)])[: process_index()]) + torch.arange(len(rows)),
            prompt_ids=self.prompt_ids[rows],
            weights=weights[rows, steps],
            lengths=torch.ones_like(rows),
        )

    @property
    def action_weights(self) -> Tensor:
        """[batch, time] The row's weight where the policy acted, and 0 elsewhere."""
        return self.action_mask * self.weights[:, None]
