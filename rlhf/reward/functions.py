"""Reward functions that users write."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from rlhf.data.rows import Completion, as_messages
from rlhf.errors import UserError
from rlhf.user_code import blamed_on, import_named


class RewardFunction:
    """Called as `f(prompts=, completions=, completion_ids=, finished=, **columns)`, as in TRL."""

    def __init__(
        self, function: str | Callable[..., Any], args: Mapping[str, Any], columns: list[str]
    ) -> None:
        """`columns` names the data's other columns. A row that lacks one gives None."""
        self.function = import_named(function, "reward function") if isinstance(function, str) else function
        self.name = getattr(self.function, "__name__", type(self.function).__name__)
        self.args = args
        self.columns = columns
        signature = inspect.signature(self.function)
        takes_all = any(given.kind is given.VAR_KEYWORD for given in signature.parameters.values())
        self._accepted = None if takes_all else set(signature.parameters)
        try:
            signature.bind(**self._arguments([]))
        except TypeError as error:
            offered = ", ".join(["prompts", "completions", "completion_ids", "finished", *columns])
            raise UserError(
                f"The reward function {self.name} cannot be called: {error}. It gets {offered}."
            ) from None

    def __call__(self, completions: list[Completion]) -> list[float | None]:
        with blamed_on(f"The reward function {self.name}"):
            result = self.function(**self._arguments(completions))
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(completions):
            got = f"a list of {len(result)}" if isinstance(result, list | tuple) else repr(result)[:80]
            raise UserError(
                f"The reward function {self.name} must return a list with one number or None for each of "
                f"{len(completions)} completions, but it returned {got}."
            )
        return [checked_reward(*pair, self.name) for pair in zip(result, completions, strict=True)]

    def _arguments(self, completions: list[Completion]) -> dict[str, Any]:
        rows = [completion.row for completion in completions]
        offered = {name: [row.columns.get(name) for row in rows] for name in self.columns} | {
            # Copies, so that a function that edits its arguments cannot change what is trained on.
            "prompts": [copy.deepcopy(row.text or row.prompt) for row in rows],
            "completions": [
                reply.text if reply.row.text else as_messages(reply.text, "assistant")
                for reply in completions
            ],
            "completion_ids": [list(completion.ids) for completion in completions],
            "finished": [completion.finished for completion in completions],
        }
        accepted = offered.keys() if self._accepted is None else self._accepted
        return {name: value for name, value in offered.items() if name in accepted} | dict(self.args)


def checked_reward(value: Any, completion: Completion, source: str) -> float | None:
    """None means that the reward does not apply. Anything else must be a finite number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return None
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise UserError(
            f"The reward {source} gave {value!r}, which is not a finite number, "
            f"for the prompt at {completion.row.where} and the completion {completion.text[:200]!r}."
        )
    return float(value)
