"""All that the learner knows about a policy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from rlhf.core.rollout import Rollout

KLDirection = Literal["new-old", "old-new"]


@dataclass(frozen=True)
class Needs:
    """What a forward pass must return beside `log_prob`."""

    value: bool = False
    entropy: bool = False
    kl_to_old: KLDirection | None = None
    distribution: bool = False


@dataclass
class Outputs:
    """Each is [batch, time], in fp32, and None unless it was asked for."""

    log_prob: Tensor
    value: Tensor | None = None
    entropy: Tensor | None = None
    kl_to_old: Tensor | None = None
    distribution: Tensor | None = None
    """[batch, time, features] Kept in `Rollout.distribution`, it makes this pass the old policy."""


class Policy(Protocol):
    """What the learner trains: `models.policy.TokenPolicy`, or an actor-critic for control."""

    memoryless: bool
    """Whether a step's outputs need nothing from earlier steps. Minibatches then mix all rows' steps."""
    separate_critic: Callable[[Rollout], Tensor] | None
    """Gives [batch, time] for a critic that is its own model. In its own pass, it needs less memory."""

    def split(self, rollout: Rollout, needs: Needs) -> Iterable[Tensor]:
        """The row indices of micro-batches that fit in memory. The caller gives each one such pass."""

    def mark_old(self) -> None:
        """Keep whatever `kl_to_old` needs of the present weights, beside `Rollout.distribution`."""

    def __call__(self, batch: Rollout, needs: Needs) -> Outputs:
        """One forward pass over a micro-batch."""
