# Swing up a two-link arm with PPO-Clip.
# Hardware: one CPU core, 1 GB
task: control
env: Acrobot-v1
algorithm: {name: ppo-clip}
steps: 150000
