# Watch a reward being gamed: it counts cheerful words, and a judge also asks for variety.
# Hardware: two CPU cores, 4 GB
task: policy
model: distilbert/distilgpt2
data: {train: data/cheerful-prompts-train.jsonl, eval: data/cheerful-prompts-eval.jsonl}
rewards:
  - function: ../reward_models/cheerful.py:cheerful_words
evaluation:
  judge: {function: ../reward_models/cheerful.py:cheerful_and_varied}
  every: 2
freeze: 0.34
algorithm: {name: ppo-clip, epochs: 1, minibatches: 2}
reference_kl: {coefficient: 0.01}
generation: {max_new_tokens: 16}
optimizer: {lr: 1.2e-4, value_head_lr: 2e-3}
steps: 24
batch_size: 32
