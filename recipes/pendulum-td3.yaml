# Swing up a pendulum with TD3.
# Hardware: one CPU core, 1 GB
task: control
env: Pendulum-v1
algorithm: {name: td3, gamma: 0.98, tau: 0.02, rollout_steps: 4}
steps: 14000
