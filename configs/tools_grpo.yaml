# After configs/tools.yaml: learn from rewards alone to use the tool on questions that the chats did not show.
task: recipes.grpo.GRPO
task_options: {reward: exact_match, samples: 4, max_new_tokens: 40}
model: {name: runs/tools/final, max_length: 256}
data:
  train: samples/tools/train.jsonl
  eval: {products: samples/tools/eval.jsonl}
train: {max_steps: 8, batch_size: 8, lr: 3.0e-5, schedule: constant, warmup: 0}
eval:
  tools: [samples.tools.calculator.multiply]
  max_turns: 2
  answer_pattern: '\d+'
  answer_match: last
  group_by: [wording]
output_dir: runs/tools-grpo
