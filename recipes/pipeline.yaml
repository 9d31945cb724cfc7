# The whole pipeline on shipped data: SFT, a reward model, and then PPO from the SFT model.
# Hardware: two CPU cores, 4 GB
extends: quickstart
stages:
  sft:
    task: sft
    model: distilbert/distilgpt2
    data: {train: data/cheerful-pairs-train.jsonl, eval: data/cheerful-pairs-eval.jsonl}   # the chosen replies
    optimizer: {lr: 5e-5}
    epochs: 1
model: stage:sft
optimizer: {lr: 5e-5}
steps: 20
