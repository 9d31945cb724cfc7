"""Results of runs and evaluations, as tables. Models' and users' text is shown as text, never as markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rlhf.data.rows import as_messages
from rlhf.terminal import printable

Table = list[list[str]]
"""A heading, and then rows."""

HEADLINES = {
    "reward": ("reward", "{:+z.2f}"),
    "judge": ("judge", "{:+z.2f}"),
    "reference_kl": ("KL from the start, nats", "{:z.2f}"),
    "length": ("completion length, tokens", "{:.1f}"),
    "loss": ("loss", "{:.3f}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "accuracy_interval": ("its 95% interval", "{0[0]:.0%} to {0[1]:.0%}"),
    "length_baseline": ('"longer wins" accuracy', "{:.1%}"),
    "shorter_won_accuracy": ("accuracy where the shorter won", "{:.1%}"),
    "length_correlation": ("correlation of score with length", "{:+z.2f}"),
    "repetition_wins": ("a completion scores higher said twice", "{:.0%}"),
    "ece": ("calibration error", "{:.3f}"),
}
EPISODE_HEADLINES = {
    "return": ("mean return", "{:z,.1f}"),
    "return_interval": ("its 95% interval", "{0[0]:z,.1f} to {0[1]:z,.1f}"),
    "return_std": ("its standard deviation", "{:,.1f}"),
    "length": ("episode length, steps", "{:,.1f}"),
}
SHOWN_CHARACTERS = 300

_FIGURES = {
    "reward": ("reward", ".2f"),
    "judge": ("judge", ".2f"),
    "kl": ("exact KL, nats", ".2f"),
    "length": ("length, tokens", ".1f"),
    "finished": ("end by themselves", ".0%"),
    "repetition": ("repetition", ".0%"),
    "diversity": ("diversity", ".0%"),
}


def with_interval(found: Mapping[str, Any] | None, form: str, is_share: bool = False) -> str:
    """`form` is a format such as `.2f`. The ends for a share stop at 0 and 1."""
    if found is None:
        return ""
    if found["low"] is None:
        return f"{found['mean']:{form}}"
    low, high = (max(found["low"], 0), min(found["high"], 1)) if is_share else (found["low"], found["high"])
    return f"{found['mean']:{form}} ({low:{form}} to {high:{form}})"


def listed(names: Iterable[str]) -> str:
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last


def headline_rows(before: dict[str, Any], after: dict[str, Any]) -> list[list[str]]:
    """A heading, then a label and both values for each of the main figures."""
    if "episodes" in after:
        tested, headlines = f"{after['episodes']:,} fresh episodes", EPISODE_HEADLINES
    else:
        tested, headlines = (
            f"{after['rows']:,} {'held-out' if after['held_out'] else 'training'} rows",
            HEADLINES,
        )
    rows = [[tested, "before", "after"]]
    for key, (label, form) in headlines.items():
        if before.get(key) is not None and after.get(key) is not None:
            rows.append([label, *(form.format(side[key]) for side in (before, after))])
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
    return found + summary["eval"]["after"].get("concerns", [])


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
        return printable(text if whole or len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…")

    def cell(sample: dict[str, Any]) -> Text:
        text = Text(shorten(sample["completion"]))
        if (reward := sample.get("reward")) is not None:
            text.append(f" ({reward:+z.1f})", style="green" if reward > 0 else "red")
        return text

    rows: list[list[str | Text]] = [
        [shorten(as_messages(old["prompt"])[-1]["content"]), cell(old), cell(new)]
        for old, new in zip(before, after, strict=True)
    ]
    print_table(["prompt", "before", "after"], rows, lines=True)


class EvaluationTables(NamedTuple):
    tables: list[Table]
    verdicts: list[str]


def evaluation_tables(result: dict[str, Any]) -> EvaluationTables:
    sides = [side for side in ("before", "after", "change") if side in result]
    kind = "held-out" if result["held_out"] else "training"
    figures = [[f"{result['prompts']:,} {kind} prompts × {result['samples']}", *sides]]
    for key in result["after"]:
        label, form = _FIGURES.get(key, (key, ".1%" if key.startswith("pass@") else ".2f"))
        figures.append([label, *(_cell(result[side].get(key), form, side == "change") for side in sides)])
    for key, rate in result.get("win_rate", {}).items():
        figures.append([f"win rate by the {key}", "", _cell(rate, ".0%"), ""])
    return EvaluationTables([figures, *filter(None, [_best_of_n(result)])], _verdicts(result))


def _cell(found: dict[str, Any] | None, form: str, is_change: bool = False) -> str:
    return with_interval(found, f"{'+' * is_change}z{form}", is_share="%" in form and not is_change)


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
        if result["samples"] > 1 and (lead := result.get("lead_over_best_of_n", {}).get(key)):
            index = ("ahead of", "behind", "not shown to differ from")[_direction(lead)]
            sentence += f", and {index} that model's best of {result['samples']}"
        found.append(f"{sentence}.")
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
