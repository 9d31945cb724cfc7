# GRPO on arithmetic word problems, rewarded for the right answer. It has not been run at full size.
# Hardware: by estimate, one GPU of 24 GB
task: policy
model: Qwen/Qwen2.5-1.5B-Instruct
data: {train: openai/gsm8k, subset: main, eval_split: test, max_eval_rows: 256}
chat: {system: "Solve the problem step by step. End with a line of #### and the number."}
rewards:
  - function: rlhf.rewards:exact_answer
algorithm: {name: grpo}
reference_kl: {coefficient: 0.01}
generation: {max_new_tokens: 400}
lora: {rank: 16}
evaluation: {every: 50}
steps: 300
batch_size: 128
