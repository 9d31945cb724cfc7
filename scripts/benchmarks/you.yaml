# PPO toward completions that say "you", for measuring memory. Give it prompts with --data.train=FILE.
task: policy
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: {max_prompt_tokens: 64, held_out: 0, max_eval_rows: 32}
rewards:
  - {function: "rlhf.rewards:regex", args: {pattern: '(?i)\byou\b'}}
generation: {max_new_tokens: 24}
steps: 20
batch_size: 16
