# A reward model for positive sentiment, from your pairs: --data.train=FILE.
# Hardware: two CPU cores, 3 GB
task: reward
model: distilbert/distilbert-base-uncased
# Uncalibrated, since sentiment-ppo's KL penalty is tuned to the raw scores.
data: {max_eval_rows: 256, validation_share: 0}
# Freezing the lower half saves a third of the arithmetic.
freeze: 0.5
optimizer: {lr: 1.5e-4, warmup_steps: 4}
steps: 70
batch_size: 16
