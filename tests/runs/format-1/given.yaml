# The recipe whose run.json files lie in run/, as the first release wrote them.
stages:
  reward: {task: reward, model: some/encoder, data: {train: pairs.jsonl}}
task: policy
model: some/decoder
data: {train: pairs.jsonl}
rewards: [{model: "stage:reward"}]
algorithm: {name: ppo-penalty, epochs: 3}
output: run
