"""The rows of an SFT or DPO run. Only their text is held: ids are made when a step needs them."""

from typing import Any, NamedTuple

from rlhf.data.rows import Pair, ReplyRow
from rlhf.data.splits import Splits
from rlhf.lm.loading import context_length, load_config, load_tokenizer
from rlhf.lm.packing import Ids, common_length
from rlhf.lm.rendering import Fitted, Renderer, keep_fitting
from rlhf.recipe.supervised import SupervisedRecipe


class Example(NamedTuple):
    texts: list[Ids]
    """The prompt with its reply, or with the chosen and then the rejected one."""
    start: int
    """Where the tokens that are learned begin."""


class Examples:
    def __init__(self, recipe: SupervisedRecipe, rows: Splits[Any]) -> None:
        self.renderer = Renderer(tokenizer := load_tokenizer(recipe.model), recipe.chat)
        # A template closes a reply by itself. Without one, the model must still learn to stop.
        self._ending = [] if self.renderer.has_template else self.renderer.eos
        self._limit = min(recipe.data.max_tokens, context_length(load_config(recipe.model), tokenizer))
        self.longest = 0
        self.train, self.eval = self._fitting(rows.train, "training"), self._fitting(rows.eval, "evaluation")
        self.steps = recipe.step_count(len(self.train), recipe.batch_size)

    def __call__(self, row: Pair | ReplyRow) -> Example:
        fit = self._fit(row)
        assert fit is not None
        prompt, *texts = fit.ids
        # Found on ids, since a template or a tokenizer may not keep the prompt's last tokens as they were.
        start = max(min(common_length(prompt, ids) for ids in texts), 1)
        return Example(texts, start)

    def _fit(self, row: Pair | ReplyRow) -> Fitted | None:
        """The prompt's ids, and then those of each text."""
        if isinstance(row, ReplyRow) and row.is_document:
            ids = self.renderer.document(str(row.replies[0]))
            return Fitted([[], ids], shortened=False) if len(ids) <= self._limit else None
        fit = self.renderer.replies(row.prompt, [None, *row.replies], self._limit - len(self._ending))
        return fit and Fitted([fit.ids[0], *(ids + self._ending for ids in fit.ids[1:])], fit.shortened)

    def _fitting(self, rows: list[Any], name: str) -> list[Pair | ReplyRow]:
        kept, limit = [], f"{self._limit} tokens (data.max_tokens, or the model's limit)"
        for row, fit in keep_fitting(rows, self._fit, limit, name):
            kept.append(row)
            self.longest = max(self.longest, *map(len, fit.ids))
        return kept
