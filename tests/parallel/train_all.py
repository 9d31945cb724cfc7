"""Trains each recipe of a JSON file in one launch, since starting processes takes longer than the runs."""

import gc
import hashlib
import json
import sys
from pathlib import Path

import rlhf
import rlhf.parallel.fsdp
import rlhf.trainers.policy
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
            held = [
                *optimizer.snapshot().values(),
                *(tensor for adam in optimizer.adams for tensor in adam.means + adam.squares),
            ]
            digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in held)).hexdigest()
            shares = gather([{"elements": sum(tensor.numel() for tensor in held), "digest": digest}])
            (self.run.path / "shares.json").write_text(json.dumps(shares))

    return run


if __name__ == "__main__":
    TrainingLoop.train = noting_shares(TrainingLoop.train)
    gc.freeze()  # As in conftest.py.
    for recipe in json.loads(Path(sys.argv[1]).read_text()):
        rlhf.train(recipe)
    leave()
