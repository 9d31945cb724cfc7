"""Results as tables on stdout. Models' and users' text is shown as text, never as markup."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.data.rows import as_messages
from rlhf.terminal import printable

HEADLINES = {
    "reward": ("reward", "{:+z.2f}"),
    "judge": ("judge", "{:+z.2f}"),
    "reference_kl": ("KL from the start, nats", "{:z.2f}"),
    "length": ("reply length, tokens", "{:.1f}"),
    "loss": ("loss", "{:.3f}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "accuracy_interval": ("its 95% interval", "{0[0]:.0%} to {0[1]:.0%}"),
    "length_baseline": ('"longer wins" accuracy', "{:.1%}"),
    "shorter_won_accuracy": ("accuracy where the shorter won", "{:.1%}"),
    "length_correlation": ("correlation of score with length", "{:+z.2f}"),
    "repetition_wins": ("a reply scores higher said twice", "{:.0%}"),
    "ece": ("calibration error", "{:.3f}"),
}
EPISODE_HEADLINES = {
    "return": ("mean return", "{:z,.1f}"),
    "return_interval": ("its 95% interval", "{0[0]:z,.1f} to {0[1]:z,.1f}"),
    "return_std": ("its standard deviation", "{:,.1f}"),
    "length": ("episode length, steps", "{:,.1f}"),
}
SHOWN_CHARACTERS = 300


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
    table = Table(box=box.SQUARE if lines else box.SIMPLE_HEAD, show_lines=lines)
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
