"""What all reports share. Each is one file with no script and no link, and users' text in it stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rlhf.data.rows import as_messages
from rlhf.terminal import printable

SHOWN_CHARACTERS = 1200
# The metrics that tell how an update went, for those runs that log them.
DIAGNOSTICS = {
    "reference_kl": "KL from the starting model, nats",
    "reference_kl_coefficient": "KL coefficient of the KL penalty",
    "trust_region_kl": "KL of a step, nats an action",
    "trust_region_coefficient": "KL coefficient of the trust region",
    "clip_fraction": "Clip fraction",
    "entropy": "Entropy, nats an action",
    "explained_variance": "Explained variance",
    "length": "Length",
    "repetition": "Repetition",
    "finished": "Share that end by themselves",
    "critic_loss": "Critic's loss",
    "grad_norm": "Gradient norm",
}
SPAN_POWERS_OF_TEN = {"reference_kl_coefficient", "trust_region_kl", "trust_region_coefficient", "grad_norm"}


def render(template: str, **values: Any) -> str:
    pages = Environment(
        loader=PackageLoader("rlhf.reports"), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    pages.filters["shown"] = _shown
    return printable(pages.get_template(template).render(**values))


def is_report(path: Path) -> bool:
    """Whether this package wrote the file."""
    with path.open("rb") as file:
        start = file.read(1024)
    return b'<meta name="generator" content="rlhf">' in start


def _shown(text: Any, keep_end: bool = False) -> str:
    turns = as_messages(text)
    whole = "\n\n".join(f"{turn['role']}: " * (len(turns) > 1) + turn["content"] for turn in turns)
    if len(whole) > SHOWN_CHARACTERS:
        whole = "…" + whole[-SHOWN_CHARACTERS:] if keep_end else whole[:SHOWN_CHARACTERS] + "…"
    return whole
