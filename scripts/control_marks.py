"""Train each shipped control recipe on several seeds, and print its returns beside its mark."""

import argparse
from statistics import median

import rlhf

MARKS = {
    **{f"cartpole-{name}": 475 for name in ("reinforce", "a2c", "ppo-clip", "ppo-penalty")},
    **{f"pendulum-{name}": -200 for name in ("ppo-clip", "ddpg", "td3", "sac")},
    "acrobot-ppo-clip": -100,
    "mountaincar-td3": 90,
}


def train(recipe: str, seed: int) -> tuple[float, float, int | None]:
    """The final return, the seconds of training, and on CartPole the episodes until it first met the mark."""
    trainer, seconds, episodes = rlhf.trainer(recipe, seed=seed), 0.0, None
    while trainer.steps_done < trainer.steps:
        seconds += trainer.step()["seconds"]
        if (
            episodes is None
            and recipe.startswith("cartpole")
            and trainer.evaluate()["return"] >= MARKS[recipe]
        ):
            episodes = trainer.episodes_done
    return trainer.evaluate()["return"], seconds, episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=list(MARKS), default=list(MARKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102, 103, 104])
    arguments = parser.parse_args()

    print(
        "| recipe | steps | mark | met | returns | training, s | episodes to the mark |\n" + "|---" * 7 + "|"
    )
    for recipe in arguments.recipes:
        returns, seconds, episodes = zip(*(train(recipe, seed) for seed in arguments.seeds), strict=True)
        cells = [
            f"`{recipe}`",
            f"{rlhf.load_recipe(recipe).steps:,}",
            str(MARKS[recipe]),
            f"{sum(value >= MARKS[recipe] for value in returns)} of {len(returns)}",
            ", ".join(f"{value:.0f}" for value in returns),
            f"{median(seconds):.0f}",
            ", ".join(str(count or "never") for count in episodes) if any(episodes) else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
