"""Several scored replies to each held-out prompt, from a model and from the one that it is set against."""

from collections import defaultdict
from typing import Any

import numpy as np

from rlhf.analysis.evaluation import Side, diversity
from rlhf.core.seeds import Purpose
from rlhf.data.rows import Completion, PromptRow
from rlhf.errors import UserError
from rlhf.lm.collector import RenderedPrompt
from rlhf.lm.language_model import Episodes
from rlhf.lm.loading import load_config, load_tokenizer
from rlhf.lm.rendering import Renderer
from rlhf.lm.replies import random_streams
from rlhf.lm.sizes import MAX_DECODE_ROWS
from rlhf.recipe.evaluating import EvalRecipe
from rlhf.reward.functions import RewardFunction
from rlhf.reward.mix import RewardMix
from rlhf.tasks.generating import Writer
from rlhf.tasks.prompts import Prompts, reward_views
from rlhf.tasks.samples import repetition
from rlhf.terminal import counting


class Evaluation:
    def __init__(
        self, recipe: EvalRecipe, rows: list[PromptRow], functions: dict[str, dict[int, RewardFunction]]
    ) -> None:
        """`functions` are those among each of the recipe's scorers."""
        self.recipe, renderer = recipe, Renderer(load_tokenizer(recipe.model), recipe.chat)
        if recipe.against and _vocabulary(recipe.against) != _vocabulary(recipe.model):
            raise UserError(
                f"{recipe.against} has another vocabulary than {recipe.model}, so it is not its start."
            )
        self.prompts = Prompts(rows, "evaluation", renderer, recipe, reward_views(recipe.scorer_models))
        longest = self.prompts.longest + recipe.generation.max_new_tokens
        self._tuned = Writer(recipe.model, recipe, renderer, longest)
        self._start = Writer(recipe.against, recipe, renderer, longest) if recipe.against else None
        self._scorers = {
            name: RewardMix(parts, functions[name], self._tuned.placement, recipe.token_budget)
            for name, parts in recipe.scorers.items()
        }

    def sides(self) -> tuple[Side | None, Side]:
        """Before and after, from the same random numbers."""
        before = self._side(self._start, "the starting model") if self._start else None
        return before, self._side(self._tuned, "the model")

    def _side(self, writer: Writer, name: str) -> Side:
        samples, count = self.recipe.samples, len(self.prompts)
        columns, at_once = defaultdict[str, list[Any]](list), max(MAX_DECODE_ROWS // samples, 1)
        for first in counting(range(0, count, at_once), f"Batches from {name}"):
            batch = [self.prompts[row] for row in range(count)[first : first + at_once]]
            for key, values in self._measure(writer, batch, first * samples).items():
                columns[key] += values
        return {key: np.array(values, float).reshape(count, -1) for key, values in columns.items()}

    def _measure(self, writer: Writer, batch: list[RenderedPrompt], first_place: int) -> dict[str, list[Any]]:
        recipe, samples = self.recipe, self.recipe.samples
        repeated = [prompt for prompt in batch for _ in range(samples)]
        prompt_ids, places = (
            [prompt.ids for prompt in repeated],
            range(first_place, first_place + len(repeated)),
        )
        seed = [recipe.seed, Purpose.COMPARING_MODELS]
        replies, texts = writer.write(
            prompt_ids, random_streams(seed, places, recipe.generation.max_new_tokens)
        )
        completions = list(
            map(Completion, [own.row for own in repeated], texts, replies.ids, replies.finished)
        )

        found: dict[str, list[Any]] = {}
        for name, scorer in self._scorers.items():
            scores = scorer(completions)
            found[name] = [score.total for score in scores]
            for part in scorer.parts if len(scorer.parts) > 1 else ():
                found[f"{name}/{part}"] = [score.parts[part] for score in scores]
        if self._start and writer is self._tuned:
            found["kl"] = writer.kl_from(self._start, Episodes(prompt_ids, replies.ids))
        return found | {
            "length": list(map(len, replies.ids)),
            "finished": replies.finished,
            "repetition": list(map(repetition, replies.ids)),
            "diversity": [
                diversity(replies.ids[at : at + samples]) for at in range(0, len(repeated), samples)
            ],
        }


def _vocabulary(name: str) -> tuple[dict[str, int], int]:
    return load_tokenizer(name).get_vocab(), load_config(name).get_text_config().vocab_size
