# Learn from a reward alone which team takes a support message. A sample is right if it is the team's name.
task: recipes.grpo.GRPO
task_options: {reward: exact_match, samples: 8, max_new_tokens: 6, temperature: 1.0, beta: 0}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_length: 128}
data:
  train: samples/teams/train.jsonl
  eval: {teams: samples/teams/eval.jsonl}
train: {max_steps: 20, batch_size: 8, lr: 2.0e-5, schedule: constant}
eval: {every: 10, normalizer: basic, group_by: [team]}
output_dir: runs/grpo
