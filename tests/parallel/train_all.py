"""Trains each recipe of a JSON file in one launch, since starting processes takes longer than the runs."""

import hashlib
import json
import sys
from pathlib import Path

import rlhf
from rlhf.parallel.collectives import gather
from rlhf.parallel.process_group import leave
from rlhf.trainers import language
from rlhf.trainers.loop import TrainingLoop


def noting_shares(train):
    """Also writes down what each process holds at the end."""

    def run(self):
        train(self)
        if isinstance(self.trainer, language.LanguageTrainer):
            optimizer = self.trainer.optimizer
            own = [
                *optimizer.snapshot().values(),
                *(cells for adam in optimizer.adams for cells in adam.means + adam.squares),
            ]
            digest = hashlib.sha256(b"".join(cells.numpy().tobytes() for cells in own)).hexdigest()
            shares = gather([{"cells": sum(cells.numel() for cells in own), "digest": digest}])
            (self.run.path / "shares.json").write_text(json.dumps(shares))

    return run


if __name__ == "__main__":
    TrainingLoop.train = noting_shares(TrainingLoop.train)
    for recipe in json.loads(Path(sys.argv[1]).read_text()):
        rlhf.train(recipe)
    leave()
