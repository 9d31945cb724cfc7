"""`rlhf score`"""

import json
import math

from rlhf.data.layouts import scored_row
from rlhf.data.splits import read_rows
from rlhf.errors import UserError
from rlhf.recipe.overrides import parse_value
from rlhf.recipe.schema import Precision
from rlhf.terminal import note

ROWS_AT_A_TIME = 512


def run(model: str, file: str, columns: str | None, precision: Precision) -> None:
    names = parse_value("data.columns", columns or "{}")
    if not isinstance(names, dict):
        raise UserError("--data.columns takes a mapping, as in '{chosen: good, rejected: bad}'.")
    rows = read_rows(file, scored_row, {str(ours): theirs and str(theirs) for ours, theirs in names.items()})

    from rlhf.lm.hardware import reuse_freed_memory
    from rlhf.reward.model import RewardModel

    reuse_freed_memory()
    reward_model = RewardModel.load(model, precision)
    too_long = []
    for start in range(0, len(rows), ROWS_AT_A_TIME):
        batch = rows[start : start + ROWS_AT_A_TIME]
        groups = reward_model.score_groups([row.prompt for row in batch], [row.replies for row in batch])
        for row, scores in zip(batch, groups, strict=True):
            keys = ["score"] if len(row.replies) == 1 else ["chosen", "rejected", "probability"]
            if scores is None:
                too_long.append(row.where)
            elif len(scores) == 2:
                scores.append((1 + math.tanh((scores[0] - scores[1]) / 2)) / 2)  # σ, without overflow.
            print(json.dumps(dict(zip(keys, scores, strict=True)) if scores else dict.fromkeys(keys)))
    if too_long:
        note(
            f"{len(too_long):,} of {len(rows):,} rows do not fit {reward_model.max_tokens} tokens, "
            f"and have null scores. The first is {too_long[0]}."
        )
