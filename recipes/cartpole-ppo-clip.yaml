# Balance a pole with PPO-Clip.
# Hardware: one CPU core, 1 GB
task: control
env: CartPole-v1
algorithm: {name: ppo-clip}
steps: 80000
