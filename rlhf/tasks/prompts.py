"""The prompts of a policy run. Only their text is held: ids are made when a step needs them."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from rlhf.data.rows import PromptRow, text_of
from rlhf.data.splits import Splits
from rlhf.errors import UserError
from rlhf.lm.collector import RenderedPrompt
from rlhf.lm.loading import context_length, load_config, load_tokenizer
from rlhf.lm.rendering import Fitted, Renderer, keep_fitting
from rlhf.recipe.evaluating import EvalRecipe
from rlhf.recipe.schema import ChatSettings, PolicyRecipe
from rlhf.reward.view import RewardView, model_in

SAMPLED_PROMPTS = 200


class Prompts:
    """The rows that, with a reply of the greatest length, fit the policy and every reward model."""

    def __init__(
        self,
        rows: list[PromptRow],
        name: str,
        renderer: Renderer,
        recipe: PolicyRecipe | EvalRecipe,
        judges: list[RewardView],
    ) -> None:
        context = context_length(load_config(recipe.model), renderer.tokenizer)
        new_tokens = recipe.generation.max_new_tokens
        if new_tokens >= context:
            raise UserError(
                f"generation.max_new_tokens is {new_tokens}, but the model takes {context} tokens in all."
            )
        self._renderer, self._limit = renderer, min(recipe.data.max_prompt_tokens, context - new_tokens)
        self._rooms = [(judge, _room_for_prompt(judge, renderer, rows, new_tokens)) for judge in judges]
        limit = f"{self._limit} tokens (data.max_prompt_tokens, or the model's limit)"
        if self._rooms:
            room = min(room for _, room in self._rooms)
            limit += f", or the {room} that a reward model has left beside generation.max_new_tokens"

        self._rows: list[tuple[PromptRow, int]] = []
        self.longest = 0
        numbers: dict[int, int] = {}
        for row, fit in keep_fitting(rows, self._fit, limit, name):
            self._rows.append((row, numbers.setdefault(hash(tuple(fit.ids[0])), len(numbers))))
            self.longest = max(self.longest, len(fit.ids[0]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: int) -> RenderedPrompt:
        row, number = self._rows[place]
        fit = self._renderer.prompt(row.prompt, self._limit)
        assert fit is not None
        return RenderedPrompt(row, fit.ids[0], number)

    def _fit(self, row: PromptRow) -> Fitted | None:
        own = self._renderer.prompt(row.prompt, self._limit)
        fits = [own, *(judge.renderer.replies(row.prompt, [""], room) for judge, room in self._rooms)]
        return own and Fitted(own.ids, any(fit and fit.shortened for fit in fits)) if all(fits) else None


class PromptSets:
    """A run's prompts. Only the held-out ones need to fit its judge."""

    def __init__(
        self, recipe: PolicyRecipe, rows: Splits[PromptRow], chats: Sequence[ChatSettings | None] = ()
    ) -> None:
        """`chats` stand in for the settings of reward models, and then judges, that do not exist yet."""
        self.renderer = Renderer(load_tokenizer(recipe.model), recipe.chat)
        self.views = reward_views(recipe.scorer_models, chats)
        optimised = self.views[: len(recipe.reward_models)]
        self.train = Prompts(rows.train, "training", self.renderer, recipe, optimised)
        self.eval = Prompts(rows.eval, "evaluation", self.renderer, recipe, self.views)
        self.longest = max(self.train.longest, self.eval.longest) + recipe.generation.max_new_tokens
        """Tokens in a prompt with its reply."""
        self.in_step = recipe.batch_size // recipe.algorithm.group_size
        self.steps = recipe.step_count(len(self.train), self.in_step)


def reward_views(names: list[str], chats: Sequence[ChatSettings | None] = ()) -> list[RewardView]:
    return [
        RewardView.of(name, load_config(name), chat)
        for name, chat in zip_longest(map(model_in, names), chats)
    ]


def _room_for_prompt(
    judge: RewardView, renderer: Renderer, rows: Sequence[PromptRow], new_tokens: int
) -> int:
    """The prompts show how many of the reward model's tokens one of the policy's makes."""
    sample = " ".join(text_of(row.prompt)[:1000] for row in rows[:SAMPLED_PROMPTS])
    theirs, ours = (
        len(side.tokenizer.encode(sample, add_special_tokens=False, verbose=False))
        for side in (judge.renderer, renderer)
    )
    reply = math.ceil(new_tokens * theirs / max(ours, 1))
    if reply >= judge.max_tokens:
        raise UserError(
            f"The reward model {judge.name} takes {judge.max_tokens} tokens, "
            f"and a reply can be about {reply} of them. Lower generation.max_new_tokens."
        )
    return judge.max_tokens - reply
