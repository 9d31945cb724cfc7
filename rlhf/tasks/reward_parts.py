"""The pairs of a reward run. Only their text is held: ids are made when a step needs them."""

from collections import defaultdict
from itertools import accumulate

from rlhf.data.order import GroupedCursor, grouped_batches
from rlhf.data.rows import Pair
from rlhf.lm.loading import load_config
from rlhf.lm.packing import Ids
from rlhf.lm.rendering import keep_fitting
from rlhf.recipe.schema import RewardRecipe
from rlhf.reward.view import RewardView


class PairRenderer:
    def __init__(self, recipe: RewardRecipe) -> None:
        view = RewardView.of(recipe.model, load_config(recipe.model), recipe.chat)
        self.renderer, self.limit = view.renderer, min(recipe.data.max_tokens, view.max_tokens)
        self.longest = 0
        self.used_ids: set[int] = set()
        self.last_ids: set[int] = set()
        """Of the texts that `fitting` has seen."""

    def fitting(self, pairs: list[Pair], name: str) -> list[Pair]:
        kept = []
        limit = f"{self.limit} tokens (data.max_tokens, or the model's limit)"
        for pair, fit in keep_fitting(
            pairs, lambda pair: self.renderer.replies(pair.prompt, pair.replies, self.limit), limit, name
        ):
            kept.append(pair)
            self.longest = max(self.longest, *map(len, fit.ids))
            self.used_ids.update(*fit.ids)
            self.last_ids.update(ids[-1] for ids in fit.ids)
        return kept

    def __call__(self, pair: Pair) -> list[Ids]:
        """The chosen text and the rejected one, each with its prompt."""
        fit = self.renderer.replies(pair.prompt, pair.replies, self.limit)
        assert fit is not None
        return fit.ids


def plan_batches(pairs: list[Pair], recipe: RewardRecipe) -> tuple[GroupedCursor, int]:
    """Endless batches that are filled prompt by prompt, and the number of steps in the run."""
    by_prompt: dict[str, list[int]] = defaultdict(list)
    for place, pair in enumerate(pairs):
        by_prompt[str(pair.prompt or pair.where)].append(place)
    groups = list(by_prompt.values())

    wanted = (recipe.epochs or 1) * len(pairs)
    seen = accumulate(map(len, grouped_batches(groups, recipe.batch_size, recipe.seed)))
    steps = recipe.steps or next(step for step, count in enumerate(seen, start=1) if count >= wanted)
    return GroupedCursor(groups, recipe.batch_size, recipe.seed), steps
