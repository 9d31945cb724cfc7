# Train a reward model on shipped preferences, then teach distilgpt2 to be cheerful.
# Hardware: two CPU cores, 4 GB
stages:
  reward:
    task: reward
    model: distilbert/distilbert-base-uncased
    data: {train: data/cheerful-pairs-train.jsonl, eval: data/cheerful-pairs-eval.jsonl}
    epochs: 2
    batch_size: 16
    optimizer: {lr: 5e-5, warmup_steps: 3}

task: policy
model: distilbert/distilgpt2
data: {train: data/cheerful-prompts-train.jsonl, eval: data/cheerful-prompts-eval.jsonl}
rewards:
  - model: stage:reward
algorithm: {name: ppo-clip, epochs: 1}
reference_kl: {coefficient: 0.15}
generation: {max_new_tokens: 14, temperature: 0.8}
optimizer: {lr: 8e-5}
steps: 45
batch_size: 32
