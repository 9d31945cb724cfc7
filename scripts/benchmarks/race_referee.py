"""The race's finish line. Its judge reads each step's samples, whose prompts are new to the policy."""

import json
import os
import sys
import time
from statistics import fmean

from transformers import pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODEL, NEW_TOKENS = "distilbert/distilgpt2", 20
GOAL, WINDOW = 0.9, 320
WORK = json.loads(sys.argv[1])


class Referee:
    """Its clock runs from `start`, and stands still while it judges."""

    def __init__(self) -> None:
        self.judge = pipeline("text-classification", JUDGE, dtype="bfloat16")
        self.positive: list[bool] = []
        self.kl: list[float] = []
        self.seconds = 0.0
        self.start()

    def start(self) -> None:
        self.started = time.perf_counter()

    def after_step(self, texts: list[str], kl: float) -> None:
        """Ends the process at the goal, or when the samples have run out."""
        self.seconds += time.perf_counter() - self.started
        self.positive += [verdict["label"] == "POSITIVE" for verdict in self.judge(texts, batch_size=64)]
        self.kl += [kl] * len(texts)
        samples, share = len(self.positive), fmean(self.positive[-WINDOW:])
        if (samples >= WINDOW and share >= GOAL) or samples >= WORK["most_samples"]:
            result = {"positive": share, "kl": fmean(self.kl[-WINDOW:]), "samples": samples}
            print("\n" + json.dumps(result | {"seconds": self.seconds}), flush=True)
            os._exit(0)
        self.start()
