# A reward model and PPO for a 1.5B chat model, with LoRA. It has not been run at full size.
# Hardware: by estimate, one GPU of 24 GB
stages:
  reward:
    task: reward
    model: Qwen/Qwen2.5-1.5B-Instruct
    data: {train: trl-lib/ultrafeedback_binarized, max_tokens: 1024}
    lora: {rank: 16}
    optimizer: {lr: 1e-4, warmup_steps: 20}
    epochs: 1
    batch_size: 64

task: policy
model: Qwen/Qwen2.5-1.5B-Instruct
data: {train: trl-lib/ultrafeedback_binarized, max_prompt_tokens: 512}
rewards:
  - model: stage:reward
lora: {rank: 16}
generation: {max_new_tokens: 512, truncated: penalise}
evaluation: {every: 50}
steps: 500
batch_size: 128
