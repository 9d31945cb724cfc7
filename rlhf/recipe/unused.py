"""Keys that were set, but that the chosen algorithm never reads.

They are no error, since one recipe should serve every algorithm in a comparison.
"""

from functools import reduce

from rlhf.core.presets import OnPolicySettings, OwnPart
from rlhf.core.settings import Settings
from rlhf.recipe.control import OffPolicySettings
from rlhf.recipe.schema import Recipe


def unused_keys(recipe: Recipe) -> list[str]:
    algorithm = getattr(recipe, "algorithm", None)
    if isinstance(algorithm, OnPolicySettings):
        read = {
            "gamma": not isinstance(algorithm.advantage, OwnPart),
            "gae_lambda": algorithm.advantage == "gae",
            "baseline": algorithm.advantage == "monte-carlo",
            "clip": algorithm.objective == "clip",
            "clip_high": algorithm.objective == "clip",
            "trust_region": algorithm.objective == "penalty",
        }
    elif isinstance(algorithm, OffPolicySettings):
        read = {
            "exploration": not algorithm.stochastic,
            "temperature": algorithm.stochastic,
            "temperature.final": algorithm.temperature.mode == "annealed",
            "temperature.target_entropy": algorithm.temperature.mode == "learned",
        }
    else:
        return []
    return [
        f"algorithm.{key}" for key, is_read in read.items() if not is_read and _was_changed(algorithm, key)
    ]


def _was_changed(settings: Settings, key: str) -> bool:
    *sections, name = key.split(".")
    section = reduce(getattr, sections, settings)
    return getattr(section, name) != type(section).model_fields[name].default
