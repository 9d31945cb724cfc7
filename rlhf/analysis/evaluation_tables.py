"""The result of `rlhf eval`, as tables and sentences."""

from typing import Any, NamedTuple

from rlhf.analysis.wording import Table, with_interval

_FIGURES = {
    "reward": ("reward", ".2f"),
    "judge": ("judge", ".2f"),
    "kl": ("exact KL, nats", ".2f"),
    "length": ("length, tokens", ".1f"),
    "finished": ("end by themselves", ".0%"),
    "repetition": ("repetition", ".0%"),
    "diversity": ("diversity", ".0%"),
}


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
            place = ("ahead of", "behind", "not shown to differ from")[_direction(lead)]
            sentence += f", and {place} that model's best of {result['samples']}"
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
