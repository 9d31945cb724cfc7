task: policy
model: some/decoder
output: ../run
steps: null
epochs: null
batch_size: 16
seed: 0
precision: auto
token_budget: null
freeze: 0.0
lora: null
chat:
  system: null
  template: null
  kwargs: {}
stages:
  reward:
    task: reward
    model: some/encoder
    output: null
    steps: null
    epochs: null
    batch_size: 16
    seed: 0
    precision: auto
    token_budget: null
    freeze: 0.0
    lora: null
    chat:
      system: null
      template: null
      kwargs: {}
    stages: {}
    data:
      train: ../pairs.jsonl
      eval: null
      held_out: 0.05
      max_eval_rows: 2000
      columns: {}
      max_tokens: 1024
    optimizer:
      lr: 2.0e-05
      schedule: linear
      warmup_steps: 0
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.0
      max_grad_norm: 1.0
data:
  train: ../pairs.jsonl
  eval: null
  held_out: 0.05
  max_eval_rows: 128
  columns: {}
  max_prompt_tokens: 1024
rewards:
- model: stage:reward
  function: null
  args: {}
  weight: 1.0
  name: null
algorithm:
  name: ppo-penalty
  advantage: gae
  objective: penalty
  epochs: 3
  minibatches: 2
  group_size: 1
  gamma: 1.0
  gae_lambda: 1.0
  whiten: true
  aggregate: tokens
  clip: 0.2
  clip_high: null
  trust_region:
    target: 0.01
    coefficient: 1.0
    direction: new-old
  value_weight: 0.1
  value_clip: null
  entropy_bonus: 0.0
critic: shared
critic_init: policy
reference_kl:
  coefficient: 0.05
  target: null
  horizon: null
generation:
  max_new_tokens: 64
  temperature: 1.0
  truncated: score
  truncation_penalty: 1.0
optimizer:
  lr: 3.0e-06
  schedule: linear
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-05
  weight_decay: 0.0
  max_grad_norm: 1.0
  critic_lr: null
  value_head_lr: 0.0003
