# The whole pipeline on shipped data: SFT, a reward model, and then PPO from the SFT model.
# Hardware: two CPU cores, 4 GB
stages:
  sft:
    task: sft
    model: distilbert/distilgpt2
    data: &pairs {train: data/cheerful-pairs-train.jsonl, eval: data/cheerful-pairs-eval.jsonl}   # SFT learns the chosen completions
    optimizer: {lr: 5e-5}
    epochs: 1
  reward:
    task: reward
    model: distilbert/distilbert-base-uncased
    data: *pairs
    freeze: 0.5
    optimizer: {lr: 1.5e-4, warmup_steps: 3}
    epochs: 2

task: policy
model: stage:sft
data: {train: data/cheerful-prompts-train.jsonl, eval: data/cheerful-prompts-eval.jsonl}
rewards:
  - model: stage:reward
freeze: 0.34
algorithm: {name: ppo-clip, epochs: 1, minibatches: 2}
reference_kl: {coefficient: 0.15}
generation: {max_new_tokens: 14, temperature: 0.8}
optimizer: {lr: 5e-5, value_head_lr: 2e-3}
steps: 20
batch_size: 32
