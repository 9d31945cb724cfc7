# A reward model and PPO for all weights of a 7B chat model, sharded with FSDP2. It has not been run at full size.
# Hardware: by estimate, eight GPUs of 80 GB, and main memory of 400 GB
extends: ultrafeedback-lora
stages:
  reward:
    model: Qwen/Qwen2.5-7B-Instruct
    lora: null
    optimizer: {lr: 5e-6}
    sharding: fsdp
    batch_size: 128
model: Qwen/Qwen2.5-7B-Instruct
lora: null
optimizer: {lr: 1e-6}
processes: 8
sharding: fsdp
batch_size: 256
