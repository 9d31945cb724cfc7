task: policy
model: ./tiny
data: {train: prompts.jsonl}
rewards: [{function: "rlhf.rewards:regex", args: {pattern: "[a-m]"}}]
algorithm: {name: ppo-penalty}
reference_kl: {target: 1}
generation: {max_new_tokens: 6}
optimizer: {lr: 1e-2, eps: 1e-3}
precision: fp32
steps: 2
batch_size: 8
