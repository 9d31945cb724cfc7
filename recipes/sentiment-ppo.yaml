# Tune distilgpt2 against sentiment-reward's model, on your prompts: --data.train=FILE.
# Hardware: two CPU cores, 4 GB
task: policy
model: distilbert/distilgpt2
# The embeddings and the lowest layers buy the least sentiment for their KL, and cost time to train.
freeze: 0.34
rewards:
  - model: runs/sentiment-reward/model
# One epoch spends the time on fresh samples. The trust region applies with --algorithm.name=ppo-penalty.
algorithm: {name: ppo-clip, epochs: 1, minibatches: 2, gae_lambda: 0.95, trust_region: {target: 0.001}}
reference_kl: {coefficient: 0.24, target: 4.8, horizon: 8}
generation: {max_new_tokens: 20}
optimizer: {lr: 7e-5, value_head_lr: 2e-3}
steps: 125
batch_size: 32
