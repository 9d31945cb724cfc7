# The defaults of format 1, by task, and then by algorithm or with LoRA. Those that were empty are left out.
# `reward` stands for each of `rewards` and for the judge. This file never changes.
any: {seed: 0, optimizer.schedule: linear, optimizer.warmup_steps: 0, optimizer.betas.0: 0.9, optimizer.betas.1: 0.999,
  optimizer.weight_decay: 0.0, optimizer.max_grad_norm: 1.0}
sft: {batch_size: 16, precision: auto, freeze: 0.0, data.encoding: utf-8, data.held_out: 0.05, data.max_eval_rows: 256,
  data.max_tokens: 1024, optimizer.lr: 2.0e-05, optimizer.eps: 1.0e-08}
sft lora: {lora.rank: 16, optimizer.lr: 0.0002}
dpo: {batch_size: 16, precision: auto, freeze: 0.0, data.encoding: utf-8, data.held_out: 0.05, data.max_eval_rows: 256,
  data.max_tokens: 1024, optimizer.lr: 2.0e-06, optimizer.eps: 1.0e-08, beta: 0.1}
dpo lora: {lora.rank: 16, optimizer.lr: 2.0e-05}
reward: {batch_size: 16, precision: auto, freeze: 0.0, data.encoding: utf-8, data.ties: drop, data.held_out: 0.05,
  data.max_eval_rows: 2000, data.max_tokens: 1024, data.validation_share: 0.05, optimizer.lr: 2.0e-05,
  optimizer.eps: 1.0e-08, loss.margin_scale: 1.0, loss.label_smoothing: 0.0, loss.centring: 0.0, keep: best}
reward lora: {lora.rank: 16, optimizer.lr: 0.0002}
policy: {batch_size: 16, precision: auto, freeze: 0.0, data.encoding: utf-8, data.held_out: 0.05, data.max_eval_rows: 128,
  data.max_prompt_tokens: 1024, optimizer.lr: 3.0e-06, optimizer.eps: 1.0e-05, optimizer.value_head_lr: 0.0003,
  reward.combine: mean, reward.spread_weight: 1.0, reward.timeout: 600.0, reward.on_error: stop, reward.max_dropped: 0.1,
  reward.weight: 1.0, algorithm.gamma: 1.0, algorithm.gae_lambda: 1.0, algorithm.baseline: mean, algorithm.aggregate: tokens,
  algorithm.clip: 0.2, algorithm.trust_region.target: 0.01, algorithm.trust_region.coefficient: 1.0, algorithm.trust_region.direction: new-old,
  algorithm.value_weight: 0.1, algorithm.entropy_bonus: 0.0, critic: shared, critic_init: policy, reference_kl.coefficient: 0.05,
  generation.max_new_tokens: 64, generation.temperature: 1.0, generation.truncated: score, generation.truncation_penalty: 1.0,
  evaluation.keep: best}
policy lora: {lora.rank: 16, optimizer.lr: 3.0e-05}
policy reinforce: {algorithm.advantage: monte-carlo, algorithm.objective: score, algorithm.epochs: 1,
  algorithm.minibatches: 1, algorithm.whiten: false, algorithm.group_size: 1, algorithm.leash: reward}
policy a2c: {algorithm.advantage: gae, algorithm.objective: score, algorithm.epochs: 1, algorithm.minibatches: 1,
  algorithm.whiten: true, algorithm.group_size: 1, algorithm.leash: reward}
policy ppo-clip: {algorithm.advantage: gae, algorithm.objective: clip, algorithm.epochs: 2, algorithm.minibatches: 1,
  algorithm.whiten: true, algorithm.group_size: 1, algorithm.leash: reward}
policy ppo-penalty: {algorithm.advantage: gae, algorithm.objective: penalty, algorithm.epochs: 2, algorithm.minibatches: 2,
  algorithm.whiten: true, algorithm.group_size: 1, algorithm.leash: reward}
policy rloo: {algorithm.advantage: leave-one-out, algorithm.objective: score, algorithm.epochs: 1, algorithm.minibatches: 1,
  algorithm.whiten: false, algorithm.group_size: 4, algorithm.leash: reward}
policy grpo: {algorithm.advantage: standardised, algorithm.objective: clip, algorithm.epochs: 1, algorithm.minibatches: 1,
  algorithm.whiten: false, algorithm.group_size: 8, algorithm.leash: loss}
control: {steps: 100000, eval_episodes: 100, algorithm.gamma: 0.99, network.hidden.0: 64, network.hidden.1: 64,
  network.activation: auto, network.head: auto, network.initial_std: 0.5, optimizer.lr: 0.001, optimizer.eps: 1.0e-08}
control reinforce: {envs: 32, algorithm.advantage: monte-carlo, algorithm.objective: score, algorithm.epochs: 1,
  algorithm.minibatches: 1, algorithm.gae_lambda: 0.95, algorithm.baseline: learned, algorithm.whiten: false,
  algorithm.aggregate: tokens, algorithm.clip: 0.2, algorithm.trust_region.target: 0.01, algorithm.trust_region.coefficient: 1.0,
  algorithm.trust_region.direction: new-old, algorithm.value_weight: 0.5, algorithm.entropy_bonus: 0.0,
  algorithm.rollout_steps: 32, algorithm.critic: separate}
control a2c: {envs: 32, algorithm.advantage: gae, algorithm.objective: score, algorithm.epochs: 1, algorithm.minibatches: 1,
  algorithm.gae_lambda: 0.95, algorithm.baseline: learned, algorithm.whiten: false, algorithm.aggregate: tokens,
  algorithm.clip: 0.2, algorithm.trust_region.target: 0.01, algorithm.trust_region.coefficient: 1.0, algorithm.trust_region.direction: new-old,
  algorithm.value_weight: 0.5, algorithm.entropy_bonus: 0.01, algorithm.rollout_steps: 16, algorithm.critic: shared}
control ppo-clip: {envs: 32, algorithm.advantage: gae, algorithm.objective: clip, algorithm.epochs: 5,
  algorithm.minibatches: 2, algorithm.gae_lambda: 0.95, algorithm.baseline: learned, algorithm.whiten: true,
  algorithm.aggregate: tokens, algorithm.clip: 0.2, algorithm.trust_region.target: 0.01, algorithm.trust_region.coefficient: 1.0,
  algorithm.trust_region.direction: new-old, algorithm.value_weight: 0.5, algorithm.entropy_bonus: 0.0,
  algorithm.rollout_steps: 32, algorithm.critic: separate}
control ppo-penalty: {envs: 32, algorithm.advantage: gae, algorithm.objective: penalty, algorithm.epochs: 5,
  algorithm.minibatches: 2, algorithm.gae_lambda: 0.95, algorithm.baseline: learned, algorithm.whiten: true,
  algorithm.aggregate: tokens, algorithm.clip: 0.2, algorithm.trust_region.target: 0.01, algorithm.trust_region.coefficient: 1.0,
  algorithm.trust_region.direction: new-old, algorithm.value_weight: 0.5, algorithm.entropy_bonus: 0.0,
  algorithm.rollout_steps: 32, algorithm.critic: separate}
control ddpg: {envs: 1, algorithm.rollout_steps: 1, algorithm.updates_per_step: 1.0, algorithm.batch_size: 128,
  algorithm.buffer_size: 1000000, algorithm.random_steps: 1000, algorithm.exploration.noise: gaussian,
  algorithm.exploration.std: 0.1, algorithm.exploration.correlation_steps: 100.0, algorithm.twin_critics: false,
  algorithm.policy_delay: 1, algorithm.target_noise: 0.0, algorithm.target_noise_clip: 0.5, algorithm.tau: 0.005,
  algorithm.temperature.mode: learned, algorithm.temperature.initial: 0.2, algorithm.temperature.final: 0.0}
control td3: {envs: 1, algorithm.rollout_steps: 1, algorithm.updates_per_step: 1.0, algorithm.batch_size: 128,
  algorithm.buffer_size: 1000000, algorithm.random_steps: 1000, algorithm.exploration.noise: gaussian,
  algorithm.exploration.std: 0.1, algorithm.exploration.correlation_steps: 100.0, algorithm.twin_critics: true,
  algorithm.policy_delay: 2, algorithm.target_noise: 0.2, algorithm.target_noise_clip: 0.5, algorithm.tau: 0.005,
  algorithm.temperature.mode: learned, algorithm.temperature.initial: 0.2, algorithm.temperature.final: 0.0}
control sac: {envs: 1, algorithm.rollout_steps: 1, algorithm.updates_per_step: 1.0, algorithm.batch_size: 128,
  algorithm.buffer_size: 1000000, algorithm.random_steps: 1000, algorithm.exploration.noise: gaussian,
  algorithm.exploration.std: 0.1, algorithm.exploration.correlation_steps: 100.0, algorithm.twin_critics: true,
  algorithm.policy_delay: 1, algorithm.target_noise: 0.0, algorithm.target_noise_clip: 0.5, algorithm.tau: 0.005,
  algorithm.temperature.mode: learned, algorithm.temperature.initial: 0.2, algorithm.temperature.final: 0.0}
control compatible-dpg: {envs: 1, algorithm.rollout_steps: 1, algorithm.updates_per_step: 0.1, algorithm.batch_size: 128,
  algorithm.buffer_size: 128, algorithm.random_steps: 0, algorithm.exploration.noise: gaussian, algorithm.exploration.std: 0.1,
  algorithm.exploration.correlation_steps: 100.0, algorithm.actor_step: plain, algorithm.w_rate: 0.1}
