"""The rows that a reward model's card quotes. Only the page has their text; the summary has hashes."""

import html
import re
from contextlib import suppress
from typing import Any

from rlhf.data.rows import Pair, fingerprint
from rlhf.data.splits import read_pairs
from rlhf.errors import UserError
from rlhf.experiments.lineage import recipe_of
from rlhf.recipe.schema import RewardRecipe
from rlhf.runs.folder import Run
from rlhf.terminal import silenced

Texts = dict[str, dict[str, Any]]
"""By a row's fingerprint, its prompt and completions."""
_QUOTED = re.compile(r'id="row-(\w+)-(prompt|chosen|rejected|completion)">([^<]*)<')


def quoted_mistakes(run: Run, summary: dict[str, Any]) -> list[dict[str, Any]]:
    """With their text, from the run's page or else from its data. One that is in neither has no text."""
    mistakes, texts = summary.get("mistakes", []), _from_page(run)
    if wanted := {mistake["row"] for mistake in mistakes if "row" in mistake} - texts.keys():
        with suppress(UserError), silenced():  # The data may have moved or changed since the run.
            texts |= _from_data(run, wanted)
    # A summary of format 1 holds the text itself.
    return [
        {"row": index} | mistake | texts.get(mistake.get("row"), {}) for index, mistake in enumerate(mistakes)
    ]


def _from_page(run: Run) -> Texts:
    texts: Texts = {}
    with suppress(OSError):
        for row, part, text in _QUOTED.findall(run.report.read_text("utf-8", "replace")):
            texts.setdefault(row, {})[part] = html.unescape(text)
    return texts


def _from_data(run: Run, wanted: set[str]) -> Texts:
    recipe, texts = recipe_of(run), {}
    assert isinstance(recipe, RewardRecipe)
    for row in read_pairs(recipe.data).eval:
        if (key := fingerprint(row)) in wanted:
            names = ("chosen", "rejected") if isinstance(row, Pair) else ("completion",)
            texts[key] = {"prompt": row.prompt} | dict(zip(names, row.completions, strict=True))
    return texts
