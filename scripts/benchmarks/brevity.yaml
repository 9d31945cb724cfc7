# PPO toward short replies, for measuring memory. Give it prompts with --data.train=FILE.
task: policy
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: {max_prompt_tokens: 64, max_eval_rows: 32}
rewards:
  - {function: "rlhf.rewards:length", args: {target: 12}}
generation: {max_new_tokens: 32}
steps: 20
batch_size: 16
