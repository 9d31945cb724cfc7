"""Reward functions that users write. One that fails or hangs never turns into a score."""

import copy
import inspect
import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

from rlhf.data.cells import plain_name
from rlhf.data.conversions import Conversion, converted
from rlhf.data.record import KNOWN_COLUMNS, look_up
from rlhf.data.rows import PromptRow
from rlhf.errors import UserError
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.llm_judge import JudgeRefused, judge
from rlhf.rewards.timeouts import EventLoop, call_within
from rlhf.rewards.verifiers import NoAnswer
from rlhf.rollouts.episode import Episode
from rlhf.terminal import is_main_process, note
from rlhf.user_code import blamed_on, import_named

INPUTS = ("prompts", "completions", "completion_ids", "finished")
FROM_TRAINER = ("trainer_state", "log_metric", "log_extra")
FAILURE_WINDOW = 100
SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Result:
    """What a function gave for one completion."""

    value: float | None = None
    """None if it failed, or does not apply."""
    error: UserError | None = None
    refused: bool = False
    """A judge would not score it. The policy can cause that, so the row is never dropped for it."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)


class Logs:
    """What one call of a function logs, as in TRL."""

    def __init__(self) -> None:
        self.metrics = defaultdict[str, list[float]](list)
        self.extras = defaultdict[str, list[Any]](list)

    def log_metric(self, name: str, value: float) -> None:
        """A number for this batch, for `metrics.jsonl`."""
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """A value for each completion, for `samples.jsonl`."""
        self.extras[str(column)] += json.loads(json.dumps(list(values), default=_as_json))

    def means(self) -> dict[str, float | None]:
        return {
            name: fmean(values) if all(map(math.isfinite, values)) else None
            for name, values in self.metrics.items()
        }


class RewardFunction:
    """Called as `f(prompts=, completions=, completion_ids=, finished=, **columns)`, as in TRL."""

    def __init__(self, settings: RewardSettings, rows: list[PromptRow]) -> None:
        """It is offered every column that one of `rows` has. A row that lacks one gives None."""
        assert settings.function is not None
        given, self.settings, self.args = settings.function, settings, settings.args
        self.function = import_named(given, "reward function") if isinstance(given, str) else given
        inner, positional, self._bound = _unwrapped(self.function)
        self.name = getattr(inner, "__name__", type(inner).__name__)
        self.is_judge = inner is judge
        self._subject = f"The reward function {self.name}"
        self._secrets = sorted(_strings([positional, self._bound]), key=len, reverse=True)
        if isinstance(given, str) and given.startswith("trl.") and self.name.startswith("get_"):
            with blamed_on(self._subject):  # These make the reward function from `args`.
                self.function, self.args = self.function(**self.args), {}
        self.progress = (1, 1)
        """The steps done, and those of the whole run. Outside a run, training is over."""
        self._recent: deque[bool] = deque(maxlen=FAILURE_WINDOW)
        self._noted: set[str] = set()
        is_ready = str(getattr(inner, "__module__", "")).startswith("rlhf.rewards.")
        self._match_parameters(rows, is_ready)
        is_async = any(map(inspect.iscoroutinefunction, (self.function, type(inner).__call__)))
        self._loop = EventLoop() if is_async else None
        if is_ready:
            self._attempt([])()  # They check their arguments on an empty batch, before anything is written.

    def state_dict(self) -> dict[str, Any]:
        return {"recent_failures": list(self._recent), "window": self._recent.maxlen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = deque(state["recent_failures"], state["window"])

    def start(self, episodes: list[Episode]) -> Callable[[], list[Result]]:
        """Returns the function that gives the results. An async reward works in the meantime."""
        return partial(self._finish, episodes, self._attempt(episodes))

    def _match_parameters(self, rows: list[PromptRow], is_ready: bool) -> None:
        """Decides what each call passes, and checks that the function can take it."""
        try:
            signature = inspect.signature(self.function)
        except ValueError:  # Its message shows what a partial has bound.
            raise UserError(f"{self._subject} does not take the arguments that are bound to it.") from None
        by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        named = [name for name, parameter in signature.parameters.items() if parameter.kind in by_keyword]
        takes_all = any(given.kind is given.VAR_KEYWORD for given in signature.parameters.values())
        columns = sorted({name for row in rows for name in _columns_of(row)})
        for name in self.settings.columns.values():
            if all(_cell(row, [name]) is None for row in rows):
                raise UserError(f"{self._subject} is given the column {name}, but no row has it.")

        # A column that happens to be called `scale` or `rubric` must not set a ready function's option.
        wanted = [name for name in named if not is_ready or name in ("answer", "tools")]
        wanted += columns if takes_all else []
        spellings = {
            name: sorted((column for column in columns if _key(column) == _key(name)), key=name.__ne__)
            for name in wanted
            if name not in (*INPUTS, *FROM_TRAINER, *self._bound, *self.args, *self.settings.columns)
        }
        for name in spellings.keys() & named:
            self._check_unambiguous(name, spellings[name], rows)
        for name, found in spellings.items():
            # The reader adds a column's plain name, so a second spelling is the file's.
            is_respelled = name == plain_name(name) and name not in KNOWN_COLUMNS and found[1:]
            if found and (name not in found or is_respelled):
                converted(Conversion.PARAMETER)
        if any(name in columns and name not in self.args for name in self._bound):
            converted(Conversion.BOUND_KEYWORD)
        self._columns = {name: found for name, found in spellings.items() if found} | {
            name: [column] for name, column in self.settings.columns.items() if takes_all or name in named
        }
        self._inputs = [name for name in (*INPUTS, *FROM_TRAINER) if takes_all or name in named]
        if "final_answers" in named and "final_answers" not in self._columns:
            self._inputs.append("final_answers")
        try:
            signature.bind(**dict.fromkeys([*self._columns, *self._inputs, *self.args]))
        except TypeError as error:
            offered = ", ".join([*INPUTS, "final_answers", *FROM_TRAINER, *columns])
            raise UserError(f"{self._subject} cannot be called: {error}. It gets {offered}.") from None

    def _check_unambiguous(self, name: str, spellings: list[str], rows: list[PromptRow]) -> None:
        if len(spellings) < 2 or name in spellings:
            return
        for row in rows:
            found = [column for column in spellings if column in row.columns]
            if any(row.columns[column] != row.columns[found[0]] for column in found[1:]):
                raise UserError(
                    f"{self._subject} takes {name}, and {row.where} has the columns {' and '.join(found)}. "
                    f"Pick one with `columns: {{{name}: {found[0]}}}`."
                )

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
        """Applies `on_error` and `max_dropped`."""
        if batch_size > (self._recent.maxlen or 0):
            self._recent = deque(self._recent, maxlen=batch_size)
        failed_before = any(self._recent)
        self._recent.append(result.error is not None and not result.refused)
        if result.error is None:
            return result
        error = self._without_secrets(result.error)
        if self.settings.on_error == "stop":
            advice = " With `on_error: drop`, such a completion takes the lowest score." * result.refused
            raise UserError(f"{error}{advice}")
        if result.refused:
            self._note_once("refusal", f"A completion takes the lowest score. {error}")
            return replace(result, value=NoAnswer(), error=None)
        if sum(self._recent) > self.settings.max_dropped * (self._recent.maxlen or 0):
            share = f"{sum(self._recent)} of the last {len(self._recent)} rows"
            raise UserError(f"{self._subject} failed on {share}, which is past max_dropped. {error}")
        if not failed_before:
            note(f"A row is left out. {error}", on_any_process=True)
        return result

    def _attempt(self, episodes: list[Episode]) -> Callable[[], list[Result]]:
        logs, seconds = Logs(), self.settings.timeout
        call = partial(self.function, **self._arguments(episodes, logs))
        wait = self._loop.start(call, seconds) if self._loop else partial(call_within, call, seconds)

        def results() -> list[Result]:
            try:
                with blamed_on(self._subject):
                    values = wait()
                return self._results(values, episodes, logs)
            except UserError as error:
                if (safe := self._without_secrets(error)) is error:
                    raise
                raise safe from None

        return results

    def _arguments(self, episodes: list[Episode], logs: Logs) -> dict[str, Any]:
        rows = [episode.row for episode in episodes]
        inputs: dict[str, list[Any]] = {
            "prompts": [row.text or row.prompt for row in rows],
            "completions": [episode.text if episode.row.text else episode.messages for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
            "finished": [episode.finished for episode in episodes],
            "final_answers": [episode.scored_text(self.settings.include_reasoning) for episode in episodes],
        }
        given = {name: [_cell(row, spellings) for row in rows] for name, spellings in self._columns.items()}
        given |= {name: inputs[name] for name in self._inputs if name in inputs}
        # Copies, so that a function that edits its arguments cannot change what is trained on.
        arguments: dict[str, Any] = copy.deepcopy(given)
        arguments |= {name: getattr(logs, name) for name in self._inputs if name.startswith("log_")}
        if "trainer_state" in self._inputs:
            arguments["trainer_state"] = _trainer_state(*self.progress)
        return arguments | self.args

    def _results(self, values: Any, episodes: list[Episode], logs: Logs) -> list[Result]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(episodes):
            got = (
                f"a list of {len(values)}" if isinstance(values, list | tuple) else self._masked(repr(values))
            )
            raise UserError(
                f"{self._subject} must return a list with one number or None for each of "
                f"{len(episodes)} completions, but it returned {got[:80]}."
            )
        extras, metrics = {}, logs.means()
        for name, column in logs.extras.items():
            if len(column) == len(episodes):
                extras[name] = column
            else:
                counts = f"{len(column)} values for {len(episodes)} completions"
                self._note_once(name, f"{self._subject} gave log_extra {counts}, so {name} is not logged.")
        return [
            replace(
                checked_reward(value, episode, self.name),
                metrics=metrics,
                extras={name: column[row] for name, column in extras.items()},
            )
            for row, (value, episode) in enumerate(zip(values, episodes, strict=True))
        ]

    def _note_once(self, topic: str, text: str) -> None:
        if topic not in self._noted:
            self._noted.add(topic)
            note(text, on_any_process=True)

    def _without_secrets(self, error: UserError) -> UserError:
        """An exception often quotes a key that was bound to the function, as in a request's URL."""
        text = self._masked(str(error))
        return error if text == str(error) else UserError(text)

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[bound value]")
        return text


def reward_functions(rewards: list[RewardSettings], rows: list[PromptRow]) -> dict[int, RewardFunction]:
    """Those of `rewards` that are functions, by their index."""
    return {
        index: RewardFunction(reward, rows)
        for index, reward in enumerate(rewards)
        if reward.function is not None
    }


def checked_reward(value: Any, episode: Episode, source: str) -> Result:
    """None means that the reward does not apply. Anything else must be a finite number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, NoAnswer):
        return Result(value)
    if isinstance(value, int | float) and math.isfinite(value):
        return Result(float(value))
    fault = (
        f"failed ({value})"
        if isinstance(value, Exception)
        else f"gave {value!r}, which is not a finite number,"
    )
    error = UserError(
        f"The reward {source} {fault} for the prompt at {episode.row.where} "
        f"and the completion {episode.text[:200]!r}."
    )
    return Result(error=error, refused=isinstance(value, JudgeRefused))


def _result_or_error(attempt: Callable[[], list[Result]]) -> Result:
    try:
        return attempt()[0]
    except UserError as error:
        return Result(error=error)


def _trainer_state(step: int, steps: int) -> Any:
    from transformers import TrainerState  # Slow to import, and recipes are checked without it.

    return TrainerState(global_step=step, max_steps=steps, is_world_process_zero=is_main_process())


def _columns_of(row: PromptRow) -> dict[str, Any]:
    tools = row.template_kwargs.get("tools")
    return row.columns if tools is None else {"tools": tools} | row.columns


def _cell(row: PromptRow, spellings: list[str]) -> Any:
    """The row's value under the first of these names that it has. A dotted name reaches into a column."""
    columns = _columns_of(row)
    try:
        return look_up(columns, next((name for name in spellings if name in columns), spellings[0]))
    except KeyError:
        return None


def _key(name: str) -> str:
    """Equal for `Ground Truth`, `GroundTruth` and `ground_truth`."""
    return re.sub(r"[\s_-]+", "", name.lower())


def _unwrapped(function: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """The function inside any `functools.partial`, and the arguments and keywords that those bind."""
    if not isinstance(function, partial):
        return function, [], {}
    inner, positional, keywords = _unwrapped(function.func)
    return inner, [*positional, *function.args], keywords | function.keywords


def _strings(value: Any, depth: int = 4) -> Iterator[str]:
    """The texts in bound values that could be keys, also as the last word of `Bearer KEY`."""
    if isinstance(value, str):
        yield from (text for text in {value, value.rpartition(" ")[2]} if len(text) >= SHORTEST_SECRET)
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item, depth - 1)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
