# Which of two arguments is more convincing, from your pairs: --data.train=FILE.
# Hardware: two CPU cores, 5 GB
task: reward
model: FacebookAI/roberta-base
# A prompt is a debate, so whole topics are set aside to pick and calibrate the model.
data: {validation_share: 0.1}
freeze: 0.67
optimizer: {lr: 1e-4, warmup_steps: 4}
epochs: 2
validate_every: 20
# A prompt has up to 500 pairs among some 30 texts. In one batch, each is computed once.
batch_size: 500
token_budget: 8000
