# For `rlhf compare`: a short sentiment-ppo, with a judge that training never sees.
# Hardware: for each run, one CPU core and 4 GB
extends: sentiment-ppo
evaluation:
  judge: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: positive}
  every: 6
  keep: last
reference_kl: {coefficient: 0.15, target: null}
optimizer: {lr: 2e-4}
checkpoint: {keep: 0}
steps: 24
