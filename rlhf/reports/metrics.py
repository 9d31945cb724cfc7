"""How each metric is labelled and formatted, and which of them each table, chart and progress line shows."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Metric(NamedTuple):
    """A metric's label, and the format of its values."""

    label: str
    spec: str = ".2f"
    signed: bool = False
    """Whether a positive value that stands alone gets a plus sign."""
    short: str | None = None
    """The label in a progress line, if it differs."""
    log_scale: bool = False
    """Whether its values can span powers of ten."""

    @property
    def title(self) -> str:
        return self.label[:1].upper() + self.label[1:]

    def format(self, value: float | list[float]) -> str:
        """A list is an interval."""
        if isinstance(value, list | tuple):
            return " to ".join(map(self.format, value))
        return f"{value:{'+' * self.signed}z{self.spec}}"


METRICS = {
    # Policies
    "reward": Metric("reward", signed=True),
    "judge": Metric("judge", signed=True),
    "reference_kl": Metric("KL from the starting model, nats", short="KL"),
    "kl": Metric("exact KL, nats"),
    "length": Metric("completion length, tokens", ".1f"),
    "finished": Metric("not truncated", ".0%"),
    "no_answer": Metric("reasoning with no answer", ".0%"),
    "repetition": Metric("repetition", ".0%"),
    "diversity": Metric("diversity", ".0%"),
    # Updates
    "loss": Metric("loss", ".3f"),
    "value_loss": Metric("critic's loss", log_scale=True),
    "reference_kl_coefficient": Metric("coefficient of the KL penalty", log_scale=True),
    "trust_region_kl": Metric("KL of a step, nats per action", log_scale=True),
    "trust_region_coefficient": Metric("coefficient of the trust region", log_scale=True),
    "clip_fraction": Metric("clip fraction"),
    "entropy": Metric("entropy, nats per action"),
    "explained_variance": Metric("explained variance"),
    "grad_norm": Metric("gradient norm", log_scale=True),
    "loss_scale": Metric("loss scale", log_scale=True),
    # Reward models, SFT and DPO
    "accuracy": Metric("accuracy", ".1%"),
    "accuracy_interval": Metric("its 95% interval", ".0%"),
    "length_baseline": Metric('"longer wins" accuracy', ".1%"),
    "shorter_won_accuracy": Metric("accuracy where the shorter won", ".1%"),
    "length_correlation": Metric("correlation of score with length", signed=True),
    "repetition_wins": Metric("a completion scores higher said twice", ".0%"),
    "ece": Metric("calibration error", ".3f"),
    "majority_baseline": Metric("accuracy of the more common thumb", ".1%"),
    "auc": Metric("AUC", ".3f"),
    "rating_correlation": Metric("correlation with the rating", signed=True),
    "rating_error": Metric("mean absolute error"),
    "rating_baseline_error": Metric("that of the median rating"),
    "annotator_agreement": Metric("agreement between annotators", ".1%"),
    "annotator_kappa": Metric("their Fleiss' kappa"),
    # Control
    "return": Metric("mean return", ",.1f", short="return"),
    "return_interval": Metric("its 95% interval", ",.1f"),
    "return_std": Metric("its standard deviation", ",.1f"),
    "temperature": Metric("SAC's temperature", log_scale=True),
}
_IN_CONTROL = {"length": Metric("episode length, steps", ",.1f")}

# Each of these is shown only for a run that has it.
PROGRESS = ("reward", "judge", "reference_kl", "accuracy", "return")
HEADLINES = (
    *("reward", "judge", "reference_kl", "return", "return_interval", "return_std", "length", "loss"),
    *("accuracy", "accuracy_interval", "majority_baseline", "auc", "length_baseline", "shorter_won_accuracy"),
    *("rating_correlation", "rating_error", "rating_baseline_error"),
    *("length_correlation", "repetition_wins", "ece", "annotator_agreement", "annotator_kappa"),
)
DIAGNOSTICS = (
    *("reference_kl", "reference_kl_coefficient", "trust_region_kl", "trust_region_coefficient"),
    *("clip_fraction", "entropy", "temperature", "length", "repetition", "finished", "no_answer"),
    *("loss", "value_loss", "explained_variance", "grad_norm"),
)


class Task(NamedTuple):
    """What a task's progress is measured in."""

    score: str
    """The metric that training raises."""
    samples: str
    """What its batches hold."""


TASKS = {
    "policy": Task("reward", "completions"),
    "control": Task("return", "environment steps"),
    "reward": Task("accuracy", "pairs"),
    "sft": Task("accuracy", "examples"),
    "dpo": Task("accuracy", "pairs"),
}


def metric(key: str, control: bool = False) -> Metric:
    """A key that the table lacks, such as a part of the reward or a pass@k, is its own label."""
    found = (_IN_CONTROL.get(key) if control else None) or METRICS.get(key)
    return found or Metric(key, ".1%" if key.startswith("pass@") else ".2f")


def describe(figures: Mapping[str, Any], keys: tuple[str, ...] = PROGRESS) -> str:
    """For a progress line."""
    known = [(METRICS[key], figures[key]) for key in keys if figures.get(key) is not None]
    return "  ".join(f"{shown.short or shown.label} {shown.format(value)}" for shown, value in known)
