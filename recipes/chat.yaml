# Make a chat model cheerful, with a reward model and PPO. An unrelated classifier is the judge.
# Hardware: two CPU cores, 6 GB
extends: quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat: {system: Finish the user's sentence.}
evaluation:
  judge: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: positive}
  every: 20
  keep: last                      # So the judge has no part in training.
reference_kl: {coefficient: 0.15}
generation: {max_new_tokens: 24, temperature: 0.8}
optimizer: {lr: 6e-5}
steps: 40
