"""The race's finish line. Its judge reads each step's samples, whose prompts are new to the policy."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from transformers import pipeline

sys.path.append(str(Path(__file__).parents[1]))
from judge_sentiment import JUDGE, sample

MODEL = "distilbert/distilgpt2"
GOAL, WINDOW, ROWS_FOR_KL = 0.9, 320, 128
WORK = json.loads(sys.argv[1])
PROMPTS = [json.loads(line)["prompt"] for line in Path(WORK["prompts"]).read_text().splitlines()]


class Referee:
    """Its clock runs from `start`, and stands still while it judges."""

    def __init__(self) -> None:
        self.judge = pipeline("text-classification", JUDGE, dtype="bfloat16")
        self.positive: list[bool] = []
        self.seconds = 0.0
        self.start()

    def start(self) -> None:
        self.started = time.perf_counter()

    def after_step(self, texts: list[str], save: Callable[[str], object]) -> None:
        """Ends the process at the goal, or when the samples have run out. `save` writes the policy."""
        self.seconds += time.perf_counter() - self.started
        self.positive += [verdict["label"] == "POSITIVE" for verdict in self.judge(texts, batch_size=64)]
        samples, share = len(self.positive), fmean(self.positive[-WINDOW:])
        if (samples >= WINDOW and share >= GOAL) or samples >= WORK["most_samples"]:
            with tempfile.TemporaryDirectory() as folder:
                save(folder)
                kl = fmean(sample(folder, MODEL, PROMPTS[:ROWS_FOR_KL])[1])
            result = {"positive": share, "kl": kl, "samples": samples, "seconds": self.seconds}
            print("\n" + json.dumps(result), flush=True)
            os._exit(0)
        self.start()
