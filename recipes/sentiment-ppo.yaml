# Tune distilgpt2 against sentiment-reward's model, on your prompts: --data.train=FILE.
# Hardware: two CPU cores, 4 GB
task: policy
model: distilbert/distilgpt2
rewards:
  - model: runs/sentiment-reward/model
algorithm: {name: ppo-clip, epochs: 1}
reference_kl: {coefficient: 0.3, target: 4}
generation: {max_new_tokens: 20}
optimizer: {lr: 5e-5}
steps: 100
batch_size: 32
