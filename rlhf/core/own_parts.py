"""A user's estimator or objective, with checks on what it returns: a wrong shape would broadcast."""

import inspect
from typing import Any

import torch
from torch import Tensor

from rlhf.core.advantages import Estimate, Estimator
from rlhf.core.objectives import Objective, Terms
from rlhf.core.policy import Outputs
from rlhf.core.presets import OwnPart
from rlhf.core.rollout import Rollout
from rlhf.errors import UserError
from rlhf.user_code import blamed_on, import_named


class OwnEstimator(Estimator):
    def __init__(self, settings: OwnPart) -> None:
        self.own, self.name = _build(settings, "estimator", Estimator)
        self.uses_critic = self.own.uses_critic

    @property
    def whole_episodes(self) -> bool:
        return self.own.whole_episodes

    def __call__(self, rollout: Rollout) -> Estimate:
        without = "" if self.uses_critic else ", which does not set uses_critic,"
        with blamed_on(self.name + without):
            result = self.own(rollout)
        advantages, returns = Estimate(*result) if isinstance(result, tuple) else Estimate(result)
        if self.uses_critic != (returns is not None):
            raise UserError(f"{self.name} must give returns if it sets uses_critic, and only then.")
        for label, cells in [("advantages", advantages), ("returns", returns)][: 1 + self.uses_critic]:
            if not _checked(cells, rollout, self.name, label)[rollout.action_weights > 0].isfinite().all():
                raise UserError(f"{self.name} gave {label} that are NaN or infinite.")
        return Estimate(advantages.float(), None if returns is None else returns.float())


class OwnObjective(Objective):
    def __init__(self, settings: OwnPart) -> None:
        self.own, self.name = _build(settings, "objective", Objective)
        self.kl_to_old = self.own.kl_to_old

    def __call__(self, outputs: Outputs, batch: Rollout, advantages: Tensor) -> Terms:
        with blamed_on(self.name):
            result = self.own(outputs, batch, advantages)
        terms = result if isinstance(result, dict) else {"policy_loss": result}
        if not _checked(terms.get("policy_loss"), batch, self.name, "policy_loss").requires_grad:
            raise UserError(f"{self.name} gave a policy_loss with no gradient. Build it from `outputs`.")
        return {label: _checked(term, batch, self.name, label).float() for label, term in terms.items()}

    def adapt(self, update_kl: float) -> dict[str, float]:
        with blamed_on(self.name):
            return dict(self.own.adapt(update_kl) or {})


def _build(settings: OwnPart, kind: str, base: type) -> tuple[Any, str]:
    """One instance for the whole run, and its name for messages."""
    code = import_named(settings.use, kind) if isinstance(settings.use, str) else settings.use
    name = f"The {kind} {getattr(code, '__name__', type(code).__name__)}"
    if not (inspect.isclass(code) and issubclass(code, base)):
        raise UserError(f"{name} must be a subclass of rlhf.{base.__name__}.")
    with blamed_on(name):
        return code(**settings.args), name


def _checked(cells: Any, rollout: Rollout, name: str, label: str) -> Tensor:
    expected = tuple(rollout.action_mask.shape)
    if not torch.is_tensor(cells) or cells.shape != expected:
        found = f"shape {tuple(cells.shape)}" if torch.is_tensor(cells) else f"a {type(cells).__name__}"
        raise UserError(f"{name} must give {label} as a [batch, time] tensor, {expected}, but gave {found}.")
    return cells
