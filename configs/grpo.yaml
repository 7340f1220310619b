# Learn from a reward alone which product a support message is about. A sample is right if it is that one word.
task: recipes.grpo.GRPO
task_options: {reward: exact_match, samples: 8, max_new_tokens: 24, temperature: 1.0, beta: 0}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_length: 128}
data:
  train: samples/products/train.jsonl
  eval: {products: samples/products/eval.jsonl}
train: {max_steps: 8, batch_size: 8, lr: 1.0e-5, schedule: constant}
eval: {every: 4, normalizer: basic, group_by: [team]}
output_dir: runs/grpo
