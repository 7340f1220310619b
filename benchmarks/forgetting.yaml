# Fine-tune on dolly, and watch what the model forgets. Put your own paths in: docs/benchmarks.md describes the data.
model: {max_length: 256}
data:
  train: ../shared/data/dolly/train.jsonl
  eval:
    dolly: ../shared/data/dolly/eval.jsonl
    arc: ../shared/data/arc/eval.jsonl
    trivia: ../shared/data/trivia/eval.jsonl
  too_long: drop
train: {lr: 3.0e-4, batch_size: 16, max_steps: 20}
eval:
  normalizer: squad
  metrics_for: {trivia: [exact_match, token_f1]}
  generate: {max_new_tokens: 16}
output_dir: runs/forgetting
