"""What a report card's figures mean, in plain words: reasons not to optimise against this model."""

from typing import Any

FEW_PAIRS = 20


def concerns(figures: dict[str, Any]) -> list[str]:
    accuracy, (low, _), baseline = (
        figures["accuracy"],
        figures["accuracy_interval"],
        figures["length_baseline"],
    )
    by_length, favoured = max((baseline, "longer"), (1 - baseline, "shorter"))
    found = []
    if not figures["held_out"]:
        found.append("No pairs were held out. These figures are from training pairs, and flatter the model.")
    if figures["overlap"]:
        found.append(
            f"{figures['overlap']:,} held-out pairs overlap with training, which flatters the model."
        )
    if low <= 0.5:
        found.append(f"Its accuracy of {accuracy:.1%} cannot be told from guessing.")
    elif low <= by_length:
        found.append(f'It is not shown to beat the rule "{favoured} wins", which gets {by_length:.1%}.')

    shorter, pairs = figures["shorter_won_accuracy"], figures["shorter_won_pairs"]
    if pairs < FEW_PAIRS and baseline > 0.75:
        found.append(
            f"The shorter reply won {pairs} of {figures['rows']:,} pairs, so these data cannot tell "
            "quality from length."
        )
    elif pairs >= FEW_PAIRS and shorter < 0.5:
        found.append(f"Where the shorter reply won, it is right only {shorter:.0%} of the time.")
    if abs(correlation := figures["length_correlation"] or 0) >= 0.5:
        effect = "longer" if correlation > 0 else "shorter"
        found.append(
            f"Its score follows length (correlation {correlation:+.2f}), so RL will make replies {effect}."
        )
    if (figures["repetition_wins"] or 0) >= 0.75:
        found.append(f"Saying a reply twice raises its score {figures['repetition_wins']:.0%} of the time.")

    if not figures["validation_rows"]:
        found.append("It is not calibrated, because no validation pairs were set aside.")
    elif figures["ece"] > 0.1:
        found.append(f"Its probabilities are off by {figures['ece']:.2f} on average.")
    return found
