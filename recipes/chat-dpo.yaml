# DPO on the pairs that `chat` trains its reward model on.
# Hardware: two CPU cores, 6 GB
task: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat: {system: Finish the user's sentence.}
data: {train: data/cheerful-pairs-train.jsonl, eval: data/cheerful-pairs-eval.jsonl}
freeze: 0.34
optimizer: {lr: 3e-5}
epochs: 2
