"""`rlhf score`: a reward model's scores for the rows of a file."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from rlhf.data.formats import scored_row
from rlhf.data.reading import RowCounts, records
from rlhf.data.rows import CompletionRow
from rlhf.errors import UserError
from rlhf.recipe.data import ReadingSettings
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.paths import model_in
from rlhf.recipe.schema import Precision
from rlhf.recipe.validation import validate_section
from rlhf.terminal import counting, note, print_json

if TYPE_CHECKING:
    from rlhf.models.chat import Fitted
    from rlhf.rewards.model import RewardModel


ROWS_AT_A_TIME = 512


def run_score(model: str, file: str, precision: Precision, label: str | None, flags: list[str]) -> None:
    settings = validate_section(ReadingSettings, parse_flags(flags), "data")
    rows, counts = [], RowCounts()
    for record in records(file, settings, settings.train_split):
        rows.append(scored_row(record))
        counts.note_unused(record)

    from rlhf.models.hardware import reuse_freed_memory
    from rlhf.rewards.model import RewardModel, RewardRenderer

    reuse_freed_memory()
    reward_model = RewardModel.load(model, precision, label=label)
    saved = RewardRenderer.of(model_in(model)).saved
    remarked: dict[str, list[str]] = defaultdict(list)
    for start in counting(range(0, len(rows), ROWS_AT_A_TIME), "Scoring batches"):
        batch = rows[start : start + ROWS_AT_A_TIME]
        fits, remarks = zip(*(_fit(row, reward_model) for row in batch), strict=True)
        for row, scores, on_row in zip(batch, reward_model.score_fitted(fits), remarks, strict=True):
            print_json(_line(row, scores, reward_model, saved))
            for remark in on_row:
                remarked[remark].append(row.where)
    for remark, places in remarked.items():
        note(f"{len(places):,} of {len(rows):,} rows {remark}. The first is {places[0]}.")
    counts.report()


def _fit(row: CompletionRow, model: "RewardModel") -> tuple["Fitted | None", list[str]]:
    """Also the remarks on the row, which each complete "rows …"."""
    from rlhf.models.chat import RowRefused

    try:
        (fit,) = model.fit([row.prompt], [row.completions], [row.template_kwargs])
    except RowRefused as refusal:
        return None, [f"{refusal.problem}, and have null scores"]
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from error
    if fit is None:
        return None, [f"do not fit {model.max_tokens} tokens, and have null scores"]
    return fit, [f"lost their oldest turns to fit {model.max_tokens} tokens"] * fit.shortened + list(
        fit.notes
    )


def _line(
    row: CompletionRow, scores: list[float] | None, model: "RewardModel", saved: dict[str, Any]
) -> dict[str, Any]:
    if len(row.completions) > 2:
        return {"scores": scores}
    if len(row.completions) == 1:
        line = {"score": scores[0] if scores else None}
        if "feedback" in saved:
            low, high = saved.get("rating_range", (0, 1))
            expected = low + (high - low) * model.probability(scores[0], model.offset) if scores else None
            line["rating" if "rating_range" in saved else "probability"] = expected
        return line
    if scores is None:
        return dict.fromkeys(["chosen", "rejected", "probability"])
    chosen, rejected = scores if row.ranks[0] <= row.ranks[1] else reversed(scores)
    return {"chosen": chosen, "rejected": rejected, "probability": model.probability(chosen, rejected)}
