"""Reward functions that users write. One that fails or hangs never turns into a score."""

import copy
import inspect
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from rlhf.data.record import look_up
from rlhf.data.rows import PromptRow
from rlhf.errors import UserError
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.timeouts import EventLoop, call_within
from rlhf.rollouts.episode import Episode
from rlhf.terminal import note
from rlhf.user_code import blamed_on, import_named

Result = float | None | UserError
"""A score, "does not apply", or why the row failed."""
INPUTS = ("prompts", "completions", "completion_ids", "finished")
CAP_WINDOW = 100


class RewardFunction:
    """Called as `f(prompts=, completions=, completion_ids=, finished=, **columns)`, as in TRL."""

    def __init__(self, settings: RewardSettings, rows: list[PromptRow]) -> None:
        """It is offered every column that one of `rows` has. A row that lacks one gives None."""
        columns = sorted({name for row in rows for name in row.columns})
        assert settings.function is not None
        given, self.settings, self.args = settings.function, settings, settings.args
        self.function = import_named(given, "reward function") if isinstance(given, str) else given
        self.name = getattr(self.function, "__name__", type(self.function).__name__)
        self._subject = f"The reward function {self.name}"
        if isinstance(given, str) and given.startswith("trl.") and self.name.startswith("get_"):
            with blamed_on(self._subject):  # These make the reward function from `args`.
                self.function, self.args = self.function(**self.args), {}
        self._columns = {name: name for name in columns} | settings.columns
        for name in settings.columns.values():
            if all(_cell(row.columns, name) is None for row in rows):
                raise UserError(f"{self._subject} is given the column {name}, but no row has it.")
        self._check_signature(columns)
        is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        self._loop = EventLoop() if is_async else None
        self._recent: deque[bool] = deque(maxlen=CAP_WINDOW)
        if isinstance(given, str) and given.startswith("rlhf.rewards"):
            self._attempt([])()  # Ours check their arguments on an empty batch, before anything is written.

    def state_dict(self) -> dict[str, Any]:
        return {"recent_failures": list(self._recent), "window": self._recent.maxlen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = deque(state["recent_failures"], state["window"])

    def _check_signature(self, columns: list[str]) -> None:
        signature = inspect.signature(self.function)
        takes_all = any(given.kind is given.VAR_KEYWORD for given in signature.parameters.values())
        self._accepted = None if takes_all else set(signature.parameters)
        try:
            signature.bind(**self._arguments([]))
        except TypeError as error:
            offered = ", ".join([*INPUTS, *columns])
            raise UserError(f"{self._subject} cannot be called: {error}. It gets {offered}.") from None

    def start(self, episodes: list[Episode]) -> Callable[[], list[Result]]:
        """Returns the function that gives the results. An async reward works in the meantime."""
        return partial(self._finish, episodes, self._attempt(episodes))

    def _finish(self, episodes: list[Episode], attempt: Callable[[], list[Result]]) -> list[Result]:
        try:
            results = attempt()
        except UserError:
            if self.settings.on_error == "stop":
                raise
            # Alone, each row shows whether it was the cause.
            attempts = [self._attempt([episode]) for episode in episodes]
            return [self._counted(_result_or_error(alone), len(episodes)) for alone in attempts]
        return [self._counted(result, len(episodes)) for result in results]

    def _counted(self, result: Result, batch_size: int) -> Result:
        if batch_size > (self._recent.maxlen or 0):
            self._recent = deque(self._recent, maxlen=batch_size)
        failed_before = any(self._recent)
        self._recent.append(isinstance(result, UserError))
        if not isinstance(result, UserError):
            return result
        if self.settings.on_error == "stop":
            raise result
        if sum(self._recent) > self.settings.max_dropped * (self._recent.maxlen or 0):
            share = f"{sum(self._recent)} of the last {len(self._recent)} rows"
            raise UserError(f"{self._subject} failed on {share}, which is past max_dropped. {result}")
        if not failed_before:
            note(f"A row is left out. {result}", on_any_process=True)
        return result

    def _attempt(self, episodes: list[Episode]) -> Callable[[], list[Result]]:
        call, seconds = partial(self.function, **self._arguments(episodes)), self.settings.timeout
        wait = self._loop.start(call(), seconds) if self._loop else partial(call_within, call, seconds)

        def results() -> list[Result]:
            with blamed_on(self._subject):
                values = wait()
            values = values.tolist() if hasattr(values, "tolist") else values
            if not isinstance(values, list | tuple) or len(values) != len(episodes):
                got = f"a list of {len(values)}" if isinstance(values, list | tuple) else repr(values)[:80]
                raise UserError(
                    f"{self._subject} must return a list with one number or None for each of "
                    f"{len(episodes)} completions, but it returned {got}."
                )
            return [checked_reward(*pair, self.name) for pair in zip(values, episodes, strict=True)]

        return results

    def _arguments(self, episodes: list[Episode]) -> dict[str, Any]:
        rows = [episode.row for episode in episodes]
        offered = {
            ours: [_cell(row.columns, name) for row in rows] for ours, name in self._columns.items()
        } | {
            "prompts": [row.text or row.prompt for row in rows],
            "completions": [episode.text if episode.row.text else episode.messages for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
            "finished": [episode.finished for episode in episodes],
        }
        accepted = offered.keys() if self._accepted is None else self._accepted
        # Copies, so that a function that edits its arguments cannot change what is trained on.
        return copy.deepcopy({name: value for name, value in offered.items() if name in accepted}) | self.args


def reward_functions(rewards: list[RewardSettings], rows: list[PromptRow]) -> dict[int, RewardFunction]:
    """Those of `rewards` that are functions, by their place."""
    return {
        index: RewardFunction(reward, rows)
        for index, reward in enumerate(rewards)
        if reward.function is not None
    }


def _cell(columns: dict[str, Any], name: str) -> Any:
    try:
        return look_up(columns, name)
    except KeyError:
        return None


def _result_or_error(attempt: Callable[[], list[Result]]) -> Result:
    try:
        return attempt()[0]
    except UserError as error:
        return error


def checked_reward(value: Any, episode: Episode, source: str) -> Result:
    """None means that the reward does not apply. Anything else must be a finite number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, int | float) and math.isfinite(value)):
        return None if value is None else float(value)
    fault = (
        f"failed ({value})"
        if isinstance(value, Exception)
        else f"gave {value!r}, which is not a finite number,"
    )
    return UserError(
        f"The reward {source} {fault} for the prompt at {episode.row.where} "
        f"and the completion {episode.text[:200]!r}."
    )
