# Balance a pole with REINFORCE and a learned baseline.
# Hardware: one CPU core, 1 GB
task: control
env: CartPole-v1
algorithm: {name: reinforce, baseline: learned}
envs: 8                           # episodes in each update
optimizer: {lr: 2e-3}
steps: 150000
