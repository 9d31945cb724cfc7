# Balance a pole with A2C.
# Hardware: one CPU core, 1 GB
task: control
env: CartPole-v1
algorithm: {name: a2c, rollout_steps: 8, value_weight: 2}
envs: 64
optimizer: {lr: 3e-3, critic_lr: 3e-3, max_grad_norm: 0.5}
steps: 200000
