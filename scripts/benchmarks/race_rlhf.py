"""This project's side of the race: the shipped recipe, with any keys changed."""

from race_referee import WORK, Referee

import rlhf

inputs = {"data.train": WORK["prompts"], "rewards.0.model": WORK["reward_model"], "seed": WORK["seed"]}
trainer, referee = rlhf.trainer("sentiment-ppo", inputs | WORK["settings"]), Referee()
while True:
    trainer.step()
    referee.after_step([sample["prompt"] + sample["completion"] for sample in trainer.samples], trainer.save)
