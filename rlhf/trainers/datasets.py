"""A run's rows, fitted to its length limits. Only their text is held: ids are made when a step needs them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

from rlhf.data.cursor import GroupedCursor, grouped_batches
from rlhf.data.rows import CompletionRow, Pair, PromptRow, text_of
from rlhf.data.splits import Splits
from rlhf.errors import UserError
from rlhf.models.chat import Fitted, Renderer, keep_fitting
from rlhf.models.loading import context_length, load_config, load_tokenizer
from rlhf.models.packing import Ids, common_length
from rlhf.recipe.paths import model_in
from rlhf.recipe.schema import ChatSettings, EvalRecipe, PolicyRecipe, RewardRecipe, SupervisedRecipe
from rlhf.rewards.model import RewardRenderer
from rlhf.rollouts.collector import RenderedPrompt

SAMPLED_PROMPTS = 200


class Prompts:
    """The rows that, with a completion of the greatest length, fit the policy and every reward model."""

    def __init__(
        self,
        rows: list[PromptRow],
        name: str,
        renderer: Renderer,
        recipe: PolicyRecipe | EvalRecipe,
        judges: list[RewardRenderer],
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

    def __getitem__(self, index: int) -> RenderedPrompt:
        row, number = self._rows[index]
        fit = self._renderer.prompt(row.prompt, self._limit)
        assert fit is not None
        return RenderedPrompt(row, fit.ids[0], number)

    def _fit(self, row: PromptRow) -> Fitted | None:
        own = self._renderer.prompt(row.prompt, self._limit)
        fits = [own, *(judge.renderer.completions(row.prompt, [""], room) for judge, room in self._rooms)]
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
        """Tokens in a prompt with its completion."""
        self.in_step = recipe.batch_size // recipe.algorithm.group_size
        self.steps = recipe.step_count(len(self.train), self.in_step)


def reward_views(names: list[str], chats: Sequence[ChatSettings | None] = ()) -> list[RewardRenderer]:
    return [
        RewardRenderer.of(name, load_config(name), chat)
        for name, chat in zip_longest(map(model_in, names), chats)
    ]


def _room_for_prompt(
    judge: RewardRenderer, renderer: Renderer, rows: Sequence[PromptRow], new_tokens: int
) -> int:
    """The prompts show how many of the reward model's tokens one of the policy's makes."""
    sample = " ".join(text_of(row.prompt)[:1000] for row in rows[:SAMPLED_PROMPTS])
    theirs, ours = (
        len(side.tokenizer.encode(sample, add_special_tokens=False, verbose=False))
        for side in (judge.renderer, renderer)
    )
    completion = math.ceil(new_tokens * theirs / max(ours, 1))
    if completion >= judge.max_tokens:
        raise UserError(
            f"The reward model {judge.name} takes {judge.max_tokens} tokens, "
            f"and a completion can be about {completion} of them. Lower generation.max_new_tokens."
        )
    return judge.max_tokens - completion


class Example(NamedTuple):
    texts: list[Ids]
    """The prompt with its completion, or with the chosen and then the rejected one."""
    start: int
    """Where the tokens that are learned begin."""


class Examples:
    def __init__(self, recipe: SupervisedRecipe, rows: Splits[Any]) -> None:
        self.renderer = Renderer(tokenizer := load_tokenizer(recipe.model), recipe.chat)
        # A template closes a completion by itself. Without one, the model must still learn to stop.
        self._ending = [] if self.renderer.has_template else self.renderer.eos
        self._limit = min(recipe.data.max_tokens, context_length(load_config(recipe.model), tokenizer))
        self.longest = 0
        self.train, self.eval = self._fitting(rows.train, "training"), self._fitting(rows.eval, "evaluation")
        self.steps = recipe.step_count(len(self.train), recipe.batch_size)

    def __call__(self, row: Pair | CompletionRow) -> Example:
        fit = self._fit(row)
        assert fit is not None
        prompt, *texts = fit.ids
        # Found on ids, since a template or a tokenizer may not keep the prompt's last tokens as they were.
        start = max(min(common_length(prompt, ids) for ids in texts), 1)
        return Example(texts, start)

    def _fit(self, row: Pair | CompletionRow) -> Fitted | None:
        """The prompt's ids, and then those of each text."""
        if isinstance(row, CompletionRow) and row.is_document:
            ids = self.renderer.document(str(row.completions[0]))
            return Fitted([[], ids], shortened=False) if len(ids) <= self._limit else None
        fit = self.renderer.completions(row.prompt, [None, *row.completions], self._limit - len(self._ending))
        return fit and Fitted([fit.ids[0], *(ids + self._ending for ids in fit.ids[1:])], fit.shortened)

    def _fitting(self, rows: list[Any], name: str) -> list[Pair | CompletionRow]:
        kept, limit = [], f"{self._limit} tokens (data.max_tokens, or the model's limit)"
        for row, fit in keep_fitting(rows, self._fit, limit, name):
            kept.append(row)
            self.longest = max(self.longest, *map(len, fit.ids))
        return kept


class PairRenderer:
    def __init__(self, recipe: RewardRecipe) -> None:
        view = RewardRenderer.of(recipe.model, load_config(recipe.model), recipe.chat)
        self.renderer, self.limit = view.renderer, min(recipe.data.max_tokens, view.max_tokens)
        self.longest = 0
        self.used_ids: set[int] = set()
        self.last_ids: set[int] = set()
        """Of the texts that `fitting` has seen."""

    def fitting(self, pairs: list[Pair], name: str) -> list[Pair]:
        kept = []
        limit = f"{self.limit} tokens (data.max_tokens, or the model's limit)"
        for pair, fit in keep_fitting(
            pairs,
            lambda pair: self.renderer.completions(pair.prompt, pair.completions, self.limit),
            limit,
            name,
        ):
            kept.append(pair)
            self.longest = max(self.longest, *map(len, fit.ids))
            self.used_ids.update(*fit.ids)
            self.last_ids.update(ids[-1] for ids in fit.ids)
        return kept

    def __call__(self, pair: Pair) -> list[Ids]:
        """The chosen text and the rejected one, each with its prompt."""
        fit = self.renderer.completions(pair.prompt, pair.completions, self.limit)
        assert fit is not None
        return fit.ids


def plan_batches(pairs: list[Pair], recipe: RewardRecipe) -> tuple[GroupedCursor, int]:
    """Endless batches that are filled prompt by prompt, and the number of steps in the run."""
    by_prompt: dict[str, list[int]] = defaultdict(list)
    for index, pair in enumerate(pairs):
        by_prompt[str(pair.prompt or pair.where)].append(index)
    groups = list(by_prompt.values())

    wanted = (recipe.epochs or 1) * len(pairs)
    seen = accumulate(map(len, grouped_batches(groups, recipe.batch_size, recipe.seed)))
    steps = recipe.steps or next(step for step, count in enumerate(seen, start=1) if count >= wanted)
    return GroupedCursor(groups, recipe.batch_size, recipe.seed), steps
