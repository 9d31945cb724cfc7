"""A run's rows, fitted to its length limits. Only their text is held: ids are made when a step needs them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, Generic, NamedTuple

from rlhf.data.conversions import Conversion, converted
from rlhf.data.cursor import DataCursor
from rlhf.data.reading import RowCounts
from rlhf.data.rows import CompletionRow, Pair, PromptRow, Row, text_of, text_only
from rlhf.data.splits import Splits
from rlhf.errors import UserError
from rlhf.models.chat import REASONING_NOT_SCORED, Fitted, Renderer, RowRefused
from rlhf.models.loading import context_length, load_config, load_tokenizer
from rlhf.models.packing import Ids, common_length
from rlhf.recipe.paths import model_in
from rlhf.recipe.schema import (
    ChatSettings,
    EvalRecipe,
    PolicyRecipe,
    SftRecipe,
    SupervisedRecipe,
)
from rlhf.rewards.model import RewardRenderer
from rlhf.rollouts.episode import TokenizedPrompt
from rlhf.terminal import note
from rlhf.trainers.id_cache import IdCache

SAMPLED_PROMPTS = 200


class FittedRows(Generic[Row]):
    """The rows that fit a limit. Those that were changed or left out are counted and reported."""

    def __init__(
        self,
        rows: Sequence[Row],
        split: str,
        fit: Callable[[Row], Fitted | None],
        limit: str,
        observe: Callable[[list[Ids]], object] = lambda texts: None,
        max_refused: float = ChatSettings().max_refused,
        strict: bool = True,
    ) -> None:
        """`limit` is for messages. `observe` sees the ids of each row that is kept.

        It is an error if the chat template refuses more than the share `max_refused` of the `training` split.
        So it is if no row is left, unless it is not `strict` and their text alone can be used.
        """
        self.rows: list[Row] = []
        self.longest = 0
        self._fit: Callable[[Row], Fitted | None] = fit
        self._observe = observe
        counts = self._add(rows, split, limit, max_refused)
        if not (strict or self.rows) and (plain := list(filter(None, map(text_only, rows)))) != list(rows):
            if [_turns(row) for row in plain] != [_turns(row) for row in rows]:
                converted(Conversion.TEXT_ONLY)
            note(f"All the {split} rows {' or '.join(counts.dropped)}, so only their text is used.")
            counts = self._add(plain, split, limit, max_refused) if plain else counts
        counts.report()

    def _add(self, rows: Sequence[Row], split: str, limit: str, max_refused: float) -> RowCounts:
        counts, refusals = RowCounts(f"{split} rows"), list[str]()
        for row in counts.each(rows, "Measuring lengths"):
            try:
                fitted = self._fit(row)
            except RowRefused as refusal:
                counts.drop(refusal.problem, row.where)
                refusals.append(f"{row.where}: {refusal}")
                if split == "training" and len(refusals) > max_refused * len(rows):
                    raise UserError(
                        f"{refusals[0]} The template refuses over {max_refused:.0%} of the rows. "
                        "Give another with chat.template, or set chat.max_refused to 1 to leave them out."
                    ) from refusal
                continue
            except UserError as error:
                raise UserError(f"{row.where}: {error}") from error
            if fitted is None:
                counts.drop(f"do not fit {limit}", row.where)
                continue
            if REASONING_NOT_SCORED in fitted.notes and fitted.ids[1:] == fitted.ids[:1]:
                counts.drop("differ only in their reasoning, which a reward model does not score", row.where)
                continue
            for remark in fitted.notes:
                counts.note(remark, row.where)
            if fitted.shortened:
                counts.note(f"lost their oldest turns to fit {limit}", row.where)
            self.rows.append(row)
            self.longest = max(self.longest, *map(len, fitted.ids))
            self._observe(fitted.ids)
        if refusals and self.rows:
            converted(Conversion.REFUSED)
        return counts


def _turns(row: PromptRow | Pair | CompletionRow) -> object:
    return row.prompt if isinstance(row, PromptRow) else (row.prompt, row.completions)


def describe_limit(tokens: int, key: str) -> str:
    return f"{tokens} tokens ({key}, or the model's limit)"


class Prompts:
    """The prompts that, with a completion of the greatest length, fit the policy and every reward model."""

    def __init__(
        self,
        rows: list[PromptRow],
        split: str,
        renderer: Renderer,
        recipe: PolicyRecipe | EvalRecipe,
        scorers: list[RewardRenderer],
    ) -> None:
        context = context_length(load_config(recipe.model), renderer.tokenizer)
        new_tokens = recipe.generation.max_new_tokens
        if new_tokens >= context:
            raise UserError(
                f"generation.max_new_tokens is {new_tokens}, but the model takes {context} tokens in all."
            )
        self._renderer, self._limit = renderer, min(recipe.data.max_prompt_tokens, context - new_tokens)
        self._rooms = [(scorer, _room_for_prompt(scorer, renderer, rows, new_tokens)) for scorer in scorers]
        limit = describe_limit(self._limit, "data.max_prompt_tokens")
        if self._rooms:
            room = min(room for _, room in self._rooms)
            limit += f", or the {room} that a reward model has left beside generation.max_new_tokens"

        hashes: list[int] = []
        fitted = FittedRows(
            rows,
            split,
            self._fit,
            limit,
            lambda texts: hashes.append(hash(tuple(texts[0]))),
            recipe.chat.max_refused,
            recipe.data.strict,
        )
        self.rows, self.longest = fitted.rows, fitted.longest
        distinct: dict[int, int] = {}
        self._prompt_ids = [distinct.setdefault(key, len(distinct)) for key in hashes]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> TokenizedPrompt:
        fit = self._renderer.prompt((row := self.rows[index]).prompt, self._limit, row.template_kwargs)
        assert fit is not None
        return TokenizedPrompt(row, fit.ids[0], self._prompt_ids[index])

    def _fit(self, row: PromptRow) -> Fitted | None:
        fit = self._renderer.prompt(row.prompt, self._limit, row.template_kwargs)
        for scorer, room in self._rooms:
            try:
                scored = fit and scorer.renderer.completions(row.prompt, [""], room, row.template_kwargs)
            except RowRefused as refusal:
                raise RowRefused(f"{refusal.problem} (for the reward model {scorer.name})") from refusal
            if fit is None or scored is None:
                return None
            notes = [f"{remark} (for {scorer.name})" for remark in scored.notes if remark not in fit.notes]
            fit = Fitted(fit.ids, fit.shortened or scored.shortened, (*fit.notes, *notes))
        return fit


class PromptDataset:
    """A policy run's prompts. Only the held-out ones need to fit its judge."""

    def __init__(
        self, recipe: PolicyRecipe, rows: Splits[PromptRow], chats: Sequence[ChatSettings | None] = ()
    ) -> None:
        """`chats` stand in for the settings of reward models, and then judges, that do not exist yet."""
        self.renderer = Renderer(load_tokenizer(recipe.model), recipe.chat)
        self.scorers = reward_renderers(recipe.scorer_models, chats)
        optimised = self.scorers[: len(recipe.reward_models)]
        self.train = Prompts(rows.train, "training", self.renderer, recipe, optimised)
        self.eval = Prompts(rows.eval, "evaluation", self.renderer, recipe, self.scorers)
        self.longest = max(self.train.longest, self.eval.longest) + recipe.generation.max_new_tokens
        """Tokens in a prompt with its completion."""
        prompts_in_step = recipe.batch_size // recipe.algorithm.group_size
        self.cursor = DataCursor(len(self.train), prompts_in_step, recipe.seed)
        self.steps = recipe.step_count(len(self.train), prompts_in_step)


def reward_renderers(names: list[str], chats: Sequence[ChatSettings | None] = ()) -> list[RewardRenderer]:
    return [RewardRenderer.of(name, chat) for name, chat in zip_longest(map(model_in, names), chats)]


def _room_for_prompt(
    scorer: RewardRenderer, renderer: Renderer, rows: Sequence[PromptRow], new_tokens: int
) -> int:
    """The prompts show how many of the reward model's tokens one of the policy's makes."""
    sample = " ".join(text_of(row.prompt)[:1000] for row in rows[:SAMPLED_PROMPTS])
    theirs, ours = (
        len(side.tokenizer.encode(sample, add_special_tokens=False, verbose=False))
        for side in (scorer.renderer, renderer)
    )
    completion = math.ceil(new_tokens * theirs / max(ours, 1))
    if completion >= scorer.max_tokens:
        raise UserError(
            f"The reward model {scorer.name} takes {scorer.max_tokens} tokens, "
            f"and a completion can be about {completion} of them. Lower generation.max_new_tokens."
        )
    return scorer.max_tokens - completion


class Example(NamedTuple):
    """One row of SFT or DPO, as ids."""

    texts: list[Ids]
    """The prompt with its completion, or with the chosen and then the rejected one."""
    start: int
    """Where the trained tokens begin."""


class SupervisedDataset:
    """The rows of an SFT or DPO run."""

    def __init__(self, recipe: SupervisedRecipe, rows: Splits[Any]) -> None:
        self.renderer = Renderer(tokenizer := load_tokenizer(recipe.model), recipe.chat)
        # A template closes a completion by itself. Without one, the model must still learn to stop.
        self._ending = [] if self.renderer.has_template else self.renderer.eos
        self._limit = min(recipe.data.max_tokens, context_length(load_config(recipe.model), tokenizer))
        limit = describe_limit(self._limit, "data.max_tokens")
        # Keeping ids takes the prompt's too, which pays only if the run reaches most rows.
        self._cache = IdCache[Any](partial(self._fit, with_prompt=True))
        reached = recipe.step_count(len(rows.train), recipe.batch_size) * recipe.batch_size
        fit = self._fit_and_keep if 2 * reached >= len(rows.train) else self._fit
        train: FittedRows[Any] = FittedRows(
            rows.train, "training", fit, limit, max_refused=recipe.chat.max_refused, strict=recipe.data.strict
        )
        held_out: FittedRows[Any] = FittedRows(
            rows.eval, "evaluation", self._fit, limit, strict=recipe.data.strict
        )
        self.train, self.eval, self.longest = train.rows, held_out.rows, max(train.longest, held_out.longest)

        by_dialogue = isinstance(recipe, SftRecipe) and recipe.data.shuffle_by == "dialogue"
        groups = [row.where for row in self.train] if by_dialogue else None
        self.cursor = DataCursor(len(self.train), recipe.batch_size, recipe.seed, groups)
        self.steps = recipe.step_count(len(self.train), recipe.batch_size)

    def encode(self, row: Pair | CompletionRow) -> Example:
        prompt, *texts = self._cache.ids(row)
        # Found on ids, since a template or a tokenizer may not keep the prompt's last tokens as they were.
        start = max(min(common_length(prompt, ids) for ids in texts), 1)
        return Example(texts, start)

    def _fit_and_keep(self, row: Pair | CompletionRow) -> Fitted | None:
        fit = self._cache.fit(row)
        return fit and replace(fit, ids=fit.ids[1:])

    def _fit(self, row: Pair | CompletionRow, with_prompt: bool = False) -> Fitted | None:
        """The ids of each text. `with_prompt` puts those of the prompt first."""
        first = int(with_prompt)
        if isinstance(row, CompletionRow) and row.is_document:
            fit = self.renderer.document(str(row.completions[0]), self._limit)
            return fit and replace(fit, ids=[[]] * first + fit.ids)
        texts, limit = [*[None] * first, *row.completions], self._limit - len(self._ending)
        fit = self.renderer.completions(row.prompt, texts, limit, row.template_kwargs)
        return fit and replace(fit, ids=fit.ids[:first] + [ids + self._ending for ids in fit.ids[first:]])
