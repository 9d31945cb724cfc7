# Which of two arguments is more convincing, from your pairs: --data.train=FILE.
# Hardware: two CPU cores, 5 GB
task: reward
model: distilbert/distilbert-base-uncased
# A prompt is a debate, so whole topics are set aside to pick and calibrate the model.
data: {validation_share: 0.1}
freeze: 0.5
optimizer: {lr: 5e-5, warmup_steps: 4}
epochs: 2
# A prompt has up to 500 pairs among some 30 texts. In one batch, each is computed once.
batch_size: 500
token_budget: 8000
