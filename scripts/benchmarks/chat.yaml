# A short run on a chat model, which also makes the benchmark's reward model. Give both stages their data:
# rlhf train scripts/benchmarks/chat.yaml --stages.reward.data.train=PAIRS --data.train=PAIRS
stages:
  reward:
    task: reward
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data: {max_tokens: 256, max_eval_rows: 48}
    optimizer: {lr: 5e-5}
    steps: 15
    batch_size: 8

task: policy
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {max_prompt_tokens: 128, max_eval_rows: 16}
rewards:
  - model: stage:reward
generation: {max_new_tokens: 48}
optimizer: {lr: 2e-5}
steps: 4
batch_size: 16
