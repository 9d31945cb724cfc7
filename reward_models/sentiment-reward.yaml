# A reward model for positive sentiment, from your pairs: --data.train=FILE.
# Hardware: two CPU cores, 3 GB
task: reward
model: distilbert/distilbert-base-uncased
steps: 100
batch_size: 16
optimizer: {lr: 5e-5, warmup_steps: 5}
