"""`rlhf score`: a reward model's scores for the rows of a file."""

from typing import TYPE_CHECKING, Any

from rlhf.data.formats import scored_row
from rlhf.data.reading import records
from rlhf.data.rows import CompletionRow
from rlhf.recipe.data import ReadingSettings
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.schema import Precision
from rlhf.recipe.validation import validate_section
from rlhf.terminal import counting, note, print_json

if TYPE_CHECKING:
    from rlhf.rewards.model import RewardModel


ROWS_AT_A_TIME = 512


def run_score(model: str, file: str, precision: Precision, label: str | None, flags: list[str]) -> None:
    settings = validate_section(ReadingSettings, parse_flags(flags), "data")
    rows = [scored_row(record) for record in records(file, settings, settings.train_split)]

    from rlhf.models.hardware import reuse_freed_memory
    from rlhf.rewards.model import RewardModel

    reuse_freed_memory()
    reward_model = RewardModel.load(model, precision, label=label)
    too_long, shortened = [], []
    for start in counting(range(0, len(rows), ROWS_AT_A_TIME), "Scoring batches"):
        batch = rows[start : start + ROWS_AT_A_TIME]
        fits = reward_model.fit([row.prompt for row in batch], [row.completions for row in batch])
        for row, fit, scores in zip(batch, fits, reward_model.score_fitted(fits), strict=True):
            too_long += [row.where] * (fit is None)
            shortened += [row.where] * bool(fit and fit.shortened)
            print_json(_line(row, scores, reward_model))
    limit = f"{reward_model.max_tokens} tokens"
    for indices, fate in [
        (too_long, f"do not fit {limit}, and have null scores"),
        (shortened, f"lost their oldest turns to fit {limit}"),
    ]:
        if indices:
            note(f"{len(indices):,} of {len(rows):,} rows {fate}. The first is {indices[0]}.")


def _line(row: CompletionRow, scores: list[float] | None, model: "RewardModel") -> dict[str, Any]:
    if len(row.completions) == 1:
        return {"score": scores[0] if scores else None}
    if len(row.completions) > 2:
        return {"scores": scores}
    if scores is None:
        return dict.fromkeys(["chosen", "rejected", "probability"])
    chosen, rejected = scores if row.ranks[0] <= row.ranks[1] else reversed(scores)
    return {"chosen": chosen, "rejected": rejected, "probability": model.probability(chosen, rejected)}
