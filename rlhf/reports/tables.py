"""Results of runs and evaluations, as tables. Models' and users' text is shown as text, never as markup."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rlhf.data.rows import Message, as_messages
from rlhf.reports.metrics import HEADLINES, metric
from rlhf.terminal import printable

Table = list[list[str]]
"""A heading, and then rows."""

SHOWN_CHARACTERS = 300


def with_interval(found: Mapping[str, Any] | None, spec: str, is_share: bool = False) -> str:
    """`spec` is a format such as `.2f`. The ends for a share stop at 0 and 1."""
    if found is None:
        return ""
    if found["low"] is None:
        return f"{found['mean']:{spec}}"
    low, high = (max(found["low"], 0), min(found["high"], 1)) if is_share else (found["low"], found["high"])
    return f"{found['mean']:{spec}} ({low:{spec}} to {high:{spec}})"


def listed(names: Iterable[str]) -> str:
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last


def as_text(dialogue: str | list[Message]) -> str:
    """For a reader: each turn with its reasoning and tool calls and, if there are several, its role."""
    turns = as_messages(dialogue)
    return "\n\n".join(f"{turn.get('role')}: " * (len(turns) > 1) + _turn_text(turn) for turn in turns)


def _turn_text(turn: Message) -> str:
    def plain(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    parts = [f"[reasoning] {plain(turn[key])}" for key in ("reasoning_content", "thinking") if turn.get(key)][
        :1
    ]
    if turn.get("content"):
        parts.append("[answer] " * bool(parts) + plain(turn["content"]))
    calls = turn.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else call
        if isinstance(function, dict):
            function = f"{function.get('name')}({plain(function.get('arguments') or '')})"
        parts.append(f"[tool call] {function}")
    return "\n".join(parts)


def shortened(text: str, limit: int) -> str:
    """The middle goes, since a prompt ends with its question and reasoning with its answer."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def evaluated_rows(figures: Mapping[str, Any], count: int, noun: str = "rows") -> str:
    """They are called held-out only where all of them are known to be."""
    if figures["held_out"] is None:
        return f"{count:,} {noun}"
    if not figures["held_out"]:
        return f"{count:,} training {noun}"
    if overlap := figures.get("overlap"):
        return f"{count:,} {noun}, {overlap:,} overlapping with training"
    return f"{count:,} {'validation' if figures.get('picked_the_model') else 'held-out'} {noun}"


def headline_rows(before: dict[str, Any], after: dict[str, Any]) -> Table:
    """A heading, then a label and both values for each of the main figures. `before` may be empty."""
    control = "episodes" in after
    tested = f"{after['episodes']:,} fresh episodes" if control else evaluated_rows(after, after["rows"])
    rows = [[tested, "before", "after"]]
    for key in HEADLINES:
        if after.get(key) is not None and (not before or before.get(key) is not None):
            shown = metric(key, control)
            rows.append([shown.label, shown.format(before[key]) if before else "", shown.format(after[key])])
    return rows


def remarks(summary: dict[str, Any]) -> list[str]:
    """What a reader of a run's figures must also know."""
    found = [f"Step {alarm['step']:,}: {alarm['text']}" for alarm in summary.get("alarms", [])]
    if (kept := summary.get("kept_step", summary["steps"])) != summary["steps"]:
        found.append(
            f"The saved model is that of step {kept:,} of {summary['steps']:,}, the judge's favourite."
            if kept
            else "The saved model is the starting one: the judge scored no later one as high."
        )
    if upgrade := summary.get("upgrade"):
        found.append(
            f"Up to step {upgrade['step']:,}, the logs are of release 0.1.0. Since then, "
            f"{'; '.join(upgrade['changes'])}."
        )
    after = summary["eval"]["after"]
    return found + after.get("concerns", caveats(after))


def caveats(figures: Mapping[str, Any]) -> list[str]:
    """Why these figures may flatter the model."""
    if figures.get("held_out", True) is None:
        return ["It is not known whether the model was trained on these rows."]
    if not figures.get("held_out", True):
        return ["These figures are from training rows, so they flatter the model."]
    if figures.get("picked_the_model"):
        return ["The judge picked the model on these same prompts, so its score flatters the model."]
    return []


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str | Text]], lines: bool = False) -> None:
    table = RichTable(box=box.SQUARE if lines else box.SIMPLE_HEAD, show_lines=lines)
    for title in heading:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    Console().print(table)


def print_samples(
    before: Sequence[dict[str, Any]], after: Sequence[dict[str, Any]], whole: bool = False
) -> None:
    """Each prompt with what the starting and the tuned model wrote, and any reward that they got."""

    def shorten(text: str) -> str:
        text = text.strip()
        return printable(text if whole else shortened(text, SHOWN_CHARACTERS))

    def cell(sample: dict[str, Any]) -> Text:
        text = Text(shorten(as_text(sample["completion"])))
        if (reward := sample.get("reward")) is not None:
            text.append(f" ({reward:+z.1f})", style="green" if reward > 0 else "red")
        return text

    rows: list[list[str | Text]] = [
        [shorten(_last_turns(old["prompt"])), cell(old), cell(new)]
        for old, new in zip(before, after, strict=True)
    ]
    print_table(["prompt", "before", "after"], rows, lines=True)


def _last_turns(prompt: str | list[Message]) -> str:
    """From the user's last turn on, since a tool's result means little without its question."""
    turns = as_messages(prompt)
    start = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return as_text(turns[start:])


class EvaluationTables(NamedTuple):
    """The result of `rlhf eval`, as tables and the sentences that go with them."""

    tables: list[Table]
    verdicts: list[str]


def evaluation_tables(result: dict[str, Any]) -> EvaluationTables:
    sides = [side for side in ("before", "after", "change") if side in result]
    figures = [[f"{evaluated_rows(result, result['prompts'], 'prompts')} × {result['samples']}", *sides]]
    for key in result["after"]:
        label, spec, *_ = metric(key)
        figures.append([label, *(_cell(result[side].get(key), spec, side == "change") for side in sides)])
    for key, rate in result.get("win_rate", {}).items():
        figures.append([f"win rate by the {key}", "", _cell(rate, ".0%"), ""])
    return EvaluationTables([figures, *filter(None, [_best_of_n(result)])], _verdicts(result))


def _cell(found: dict[str, Any] | None, spec: str, is_change: bool = False) -> str:
    return with_interval(found, f"{'+' * is_change}z{spec}", is_share="%" in spec and not is_change)


def _best_of_n(result: dict[str, Any]) -> Table | None:
    if len(result.get("best_of_n", [])) < 2:
        return None
    scorers, after = list(result["lead_over_best_of_n"]), result["after"]
    rows = [
        [
            f"best of {row['n']}",
            f"at most {row['kl_bound']:.2f}",
            *(_cell(row.get(key), ".2f") for key in scorers),
        ]
        for row in result["best_of_n"][1:]
    ]
    kl = f"{after['kl']['mean']:z.2f}" if "kl" in after else ""
    tuned = ["the tuned model", kl, *(_cell(after[key], ".2f") for key in scorers)]
    return [["the baseline to beat", "KL, nats", *scorers], *rows, tuned]


def _verdicts(result: dict[str, Any]) -> list[str]:
    found = []
    for key in result.get("win_rate", {}):
        change = ("better than", "worse than", "not shown to differ from")[_direction(result["change"][key])]
        sentence = f"By the {key}, it is {change} {result.get('against', 'the starting model')}"
        if result["samples"] > 1 and (margin := result.get("lead_over_best_of_n", {}).get(key)):
            standing = ("ahead of", "behind", "not shown to differ from")[_direction(margin)]
            sentence += f", and {standing} that model's best of {result['samples']}"
        found.append(f"{sentence}.")
    found += caveats(result)
    if "before" not in result:
        found.append("There is no model to compare with. Name one with --against.")
    if "reward" not in result["after"]:
        found.append("Nothing was scored. Name a reward with --rewards.0.model or --rewards.0.function.")
    elif "judge" not in result["after"]:
        found.append("A reward can be gamed. For a second opinion, add --evaluation.judge.model.")
    if "reward" in result["after"] and not any(key.startswith("pass@") for key in result["after"]):
        found.append("pass@k needs a reward that is 0 or 1, or the reward that passes as --passing.")
    return found


def _direction(change: dict[str, Any]) -> int:
    """0 for above zero, 1 for below, and 2 if its interval cannot tell."""
    if change["low"] is None or change["low"] <= 0 <= change["high"]:
        return 2
    return int(change["mean"] < 0)
