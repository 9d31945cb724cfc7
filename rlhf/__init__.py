"""Reward models and PPO for language models. Each name is imported on first use, as torch takes seconds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlhf.errors import UserError
from rlhf.version import __version__

if TYPE_CHECKING:
    from rlhf.control.policy import ControlPolicy
    from rlhf.core.advantages import Estimate, Estimator
    from rlhf.core.objectives import Objective
    from rlhf.experiments.comparison import compare
    from rlhf.experiments.evaluation import evaluate
    from rlhf.pipeline import train, trainer
    from rlhf.recipe.loading import load_recipe
    from rlhf.reports.pages import report
    from rlhf.rewards.model import RewardModel

__all__ = [
    "ControlPolicy",
    "Estimate",
    "Estimator",
    "Objective",
    "RewardModel",
    "UserError",
    "__version__",
    "compare",
    "evaluate",
    "load_recipe",
    "report",
    "train",
    "trainer",
]

_HOMES = {
    "ControlPolicy": "rlhf.control.policy",
    "Estimate": "rlhf.core.advantages",
    "Estimator": "rlhf.core.advantages",
    "Objective": "rlhf.core.objectives",
    "RewardModel": "rlhf.rewards.model",
    "compare": "rlhf.experiments.comparison",
    "evaluate": "rlhf.experiments.evaluation",
    "report": "rlhf.reports.pages",
    "load_recipe": "rlhf.recipe.loading",
    "train": "rlhf.pipeline",
    "trainer": "rlhf.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
