# Train a reward model on shipped preferences, then teach distilgpt2 to be cheerful.
# Hardware: two CPU cores, 4 GB
stages:
  reward:
    task: reward
    model: distilbert/distilbert-base-uncased
    data: {train: data/cheerful-pairs-train.jsonl, eval: data/cheerful-pairs-eval.jsonl}
    freeze: 0.5
    optimizer: {lr: 1.5e-4, warmup_steps: 3}
    epochs: 2
    batch_size: 16

task: policy
model: distilbert/distilgpt2
data: {train: data/cheerful-prompts-train.jsonl, eval: data/cheerful-prompts-eval.jsonl}
rewards:
  - model: stage:reward
freeze: 0.34
algorithm: {name: ppo-clip, epochs: 1, minibatches: 2}
reference_kl: {coefficient: 0.15}
generation: {max_new_tokens: 14, temperature: 0.8}
optimizer: {lr: 1.2e-4, value_head_lr: 2e-3}
steps: 45
batch_size: 32
