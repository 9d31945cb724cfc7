"""From a recipe's `algorithm` to its estimator and objective, built in or the user's own."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from rlhf.core.advantages import GAE, Estimate, Estimator, LeaveOneOut, MonteCarlo, Standardised
from rlhf.core.kl import KLPenalty, TrustRegion
from rlhf.core.objectives import ClippedRatio, Objective, PenalisedRatio, ScoreFunction, Terms
from rlhf.core.policy import KLDirection, Outputs
from rlhf.core.presets import CustomSettings, OnPolicySettings
from rlhf.core.rollout import Rollout
from rlhf.core.settings import KLPenaltySettings
from rlhf.core.state import State, capture, restore
from rlhf.errors import UserError
from rlhf.user_code import blamed_on, import_named

ESTIMATORS: dict[str, Callable[[OnPolicySettings], Estimator]] = {
    "gae": lambda given: GAE(given.gamma, given.gae_lambda),
    "monte-carlo": lambda given: MonteCarlo(given.gamma, given.baseline),
    "leave-one-out": lambda given: LeaveOneOut(given.gamma),
    "standardised": lambda given: Standardised(given.gamma),
}

OBJECTIVES: dict[str, Callable[[OnPolicySettings], Objective]] = {
    "score": lambda given: ScoreFunction(),
    "clip": lambda given: ClippedRatio(given.clip, given.clip_high or given.clip),
    "penalty": lambda given: PenalisedRatio(
        TrustRegion(given.trust_region.coefficient, given.trust_region.target), given.trust_region.direction
    ),
}


@dataclass(frozen=True)
class Algorithm:
    """An advantage estimator, an objective, and the settings that schedule their updates."""

    estimator: Estimator
    objective: Objective
    settings: OnPolicySettings


def build_algorithm(settings: OnPolicySettings) -> Algorithm:
    advantage, objective = settings.advantage, settings.objective
    return Algorithm(
        CustomEstimator(advantage)
        if isinstance(advantage, CustomSettings)
        else ESTIMATORS[advantage](settings),
        CustomObjective(objective)
        if isinstance(objective, CustomSettings)
        else OBJECTIVES[objective](settings),
        settings,
    )


def build_kl_penalty(settings: KLPenaltySettings, steps: int, in_loss: bool) -> KLPenalty | None:
    if settings.coefficient == 0:
        return None
    return KLPenalty(settings.coefficient, settings.target, settings.horizon or max(steps / 20, 2), in_loss)


class CustomState:
    """Checkpoint state for a user's object: its `state_dict`, or else all of its attributes."""

    wrapped: Any

    def state_dict(self) -> State:
        with _explaining_state():
            return {"user": capture(self.wrapped, type(self.wrapped).__name__)}

    def load_state_dict(self, state: State) -> None:
        with _explaining_state():
            restore(self.wrapped, state["user"])


@contextmanager
def _explaining_state() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise UserError(
            f"A checkpoint cannot keep your class's state: {error}. Give it state_dict and load_state_dict."
        ) from None


class CustomEstimator(CustomState, Estimator):
    """A user's estimator, with checks on what it returns: a wrong shape would broadcast."""

    def __init__(self, settings: CustomSettings) -> None:
        self.wrapped, self.name = _build(settings, "estimator", Estimator)
        self.uses_critic, self.whole_episodes = self.wrapped.uses_critic, self.wrapped.whole_episodes

    def __call__(self, rollout: Rollout) -> Estimate:
        without = "" if self.uses_critic else ", which does not set uses_critic,"
        with blamed_on(self.name + without):
            result = self.wrapped(rollout)
        advantages, returns = Estimate(*result) if isinstance(result, tuple) else Estimate(result)
        if self.uses_critic != (returns is not None):
            raise UserError(f"{self.name} must give returns if it sets uses_critic, and only then.")
        advantages = self._finite(advantages, rollout, "advantages")
        return Estimate(advantages, None if returns is None else self._finite(returns, rollout, "returns"))

    def _finite(self, values: Any, rollout: Rollout, label: str) -> Tensor:
        if not _checked(values, rollout, self.name, label)[rollout.action_weights > 0].isfinite().all():
            raise UserError(f"{self.name} gave {label} that are NaN or infinite.")
        return values.float()


class CustomObjective(CustomState, Objective):
    """A user's objective, with the same checks. What it logs is named `objective/NAME`."""

    def __init__(self, settings: CustomSettings) -> None:
        self.wrapped, self.name = _build(settings, "objective", Objective)
        self.kl_to_old = self.wrapped.kl_to_old
        if self.kl_to_old not in (None, *get_args(KLDirection)):
            raise UserError(f"{self.name} must set kl_to_old to 'new-old' or 'old-new'.")

    def __call__(self, outputs: Outputs, batch: Rollout, advantages: Tensor) -> Terms:
        with blamed_on(self.name):
            result = self.wrapped(outputs, batch, advantages)
        terms = result if isinstance(result, dict) else {"policy_loss": result}
        if not _checked(terms.get("policy_loss"), batch, self.name, "policy_loss").requires_grad:
            raise UserError(f"{self.name} gave a policy_loss with no gradient. Build it from `outputs`.")
        checked = {label: _checked(term, batch, self.name, label).float() for label, term in terms.items()}
        return {"policy_loss": checked.pop("policy_loss")} | _prefixed(checked)

    def adapt(self, update_kl: float) -> dict[str, float]:
        with blamed_on(self.name):
            return _prefixed(
                {label: float(value) for label, value in (self.wrapped.adapt(update_kl) or {}).items()}
            )

    def damping(self, advantage_variance: Tensor) -> float:
        return self.wrapped.damping(advantage_variance)


def _prefixed(logged: dict[str, Any]) -> dict[str, Any]:
    """So that a user's name cannot replace one of the run's own metrics."""
    return {f"objective/{label}": value for label, value in logged.items()}


def _build(settings: CustomSettings, kind: str, base: type) -> tuple[Any, str]:
    """One instance for the whole run, and its name for messages."""
    code = import_named(settings.use, kind) if isinstance(settings.use, str) else settings.use
    name = f"The {kind} {getattr(code, '__name__', type(code).__name__)}"
    if not (inspect.isclass(code) and issubclass(code, base)):
        raise UserError(f"{name} must be a subclass of rlhf.{base.__name__}.")
    with blamed_on(name):
        return code(**settings.args), name


def _checked(values: Any, rollout: Rollout, name: str, label: str) -> Tensor:
    expected = tuple(rollout.action_mask.shape)
    if not torch.is_tensor(values) or values.shape != expected:
        found = f"shape {tuple(values.shape)}" if torch.is_tensor(values) else f"a {type(values).__name__}"
        raise UserError(f"{name} must give {label} as a [batch, time] tensor, {expected}, but gave {found}.")
    return values
