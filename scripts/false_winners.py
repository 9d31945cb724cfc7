"""How often `rlhf compare` names a winner among variants of equal quality, on simulated results."""

import argparse
import gc

import numpy as np

from rlhf.experiments.statistics import pair_tests

# Each gives results [variants, seeds].
SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "luck that seeds share": lambda random, size: random.normal(size=size) + 3 * random.normal(size=size[1]),
    "skewed": lambda random, size: random.lognormal(size=size),
    "a ceiling, with falls": lambda random, size: np.minimum(random.normal(600, 200, size), 500),
    "a pass rate on 64 prompts": lambda random, size: random.binomial(64, 0.95, size) / 64,
}


def false_winner_rate(shape: str, variants: int, seeds: int, trials: int) -> float:
    random, named = np.random.default_rng(0), 0
    for _ in range(trials):
        results = SHAPES[shape](random, (variants, seeds))
        tests = pair_tests({"final": {str(index): dict(enumerate(row)) for index, row in enumerate(results)}})
        named += any(test["winner"] for test in tests)
    return named / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    gc.freeze()  # statsmodels collects garbage in each correction.
    trials, grids = parser.parse_args().trials, [(2, 3), (6, 3), (4, 10)]
    print("| results |", " | ".join(f"{variants} variants, {seeds} seeds" for variants, seeds in grids), "|")
    for shape in SHAPES:
        print(
            f"| {shape} |",
            " | ".join(f"{false_winner_rate(shape, *grid, trials):.1%}" for grid in grids),
            "|",
        )


if __name__ == "__main__":
    main()
