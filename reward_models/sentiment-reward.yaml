# A reward model for positive sentiment, from your pairs: --data.train=FILE.
# Hardware: two CPU cores, 3 GB
task: reward
model: distilbert/distilbert-base-uncased
data: {max_eval_rows: 256}
# Freezing the lower half saves a third of the arithmetic.
freeze: 0.5
optimizer: {lr: 1.5e-4, warmup_steps: 4}
steps: 70
batch_size: 16
