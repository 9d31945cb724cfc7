# Swing up a pendulum with PPO-Clip and a Gaussian policy.
# Hardware: one CPU core, 1 GB
task: control
env: Pendulum-v1
algorithm: {name: ppo-clip, gamma: 0.95, rollout_steps: 128, epochs: 10, minibatches: 8}
network: {initial_std: 1}
envs: 16
steps: 100000
