# Find a linear-quadratic regulator's optimal gain with a compatible critic.
# Hardware: one CPU core, 1 GB
task: control
env: envs/regulator.py:Regulator-v0
algorithm: {name: compatible-dpg, gamma: 0.9, exploration: {std: 1.0}}
network: {hidden: []}
optimizer: {lr: 0.005, critic_lr: 0.003}
envs: 10
steps: 20000
