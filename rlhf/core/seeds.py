"""Random streams are named by [seed, purpose, step, …], so none depends on what ran before it."""

from enum import IntEnum


class Purpose(IntEnum):
    """What a random stream is for. Changing a number would change every run."""

    DATA_ORDER = 1
    SAMPLING = 2
    MINIBATCHES = 3
    EVALUATION = 4
    ENVIRONMENTS = 5
    GROUP_SPLITS = 6
    PROBES = 7
    COMPARING_MODELS = 8
    CONFIRMING = 9
