# Drive up a hill with TD3, exploring by Ornstein-Uhlenbeck noise.
# Hardware: one CPU core, 1 GB
task: control
env: MountainCarContinuous-v0
algorithm:
  name: td3
  # Only pushes that last can rock the car up to the goal. Independent noise cancels out.
  exploration: {noise: ornstein-uhlenbeck, std: 0.6, correlation_steps: 20}
  gamma: 0.98
  tau: 0.05
  updates_per_step: 0.125
normalise: {observations: true}   # the velocity's range is a thirteenth of the position's
envs: 8
steps: 50000
