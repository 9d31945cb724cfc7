# Balance a pole with PPO-Penalty.
# Hardware: one CPU core, 1 GB
task: control
env: CartPole-v1
algorithm: {name: ppo-penalty}
steps: 80000
