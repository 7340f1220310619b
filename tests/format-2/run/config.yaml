task: causal_lm
model:
  name: model
  max_length: null
  kwargs: {}
  chat_template: null
  chat_template_kwargs: {}
  add_tokens: []
  labels: null
  language: en
  lora: null
  source_language: null
  target_language: null
  quantize: null
  processor_kwargs: {}
data:
  train: train.jsonl
  eval: eval.jsonl
  eval_fraction: 0.0
  columns: {}
  too_long: null
  encoding: utf-8
  streaming: false
  shuffle_buffer: 10000
  workers: null
  bad_rows: error
train:
  epochs: 1
  max_steps: 2
  batch_size: 5
  max_batch_tokens: null
  drop_last: false
  lr: 0.003
  warmup: 0.0
  schedule: constant
  weight_decay: 0.0
  max_grad_norm: 1.0
  label_smoothing: 0.0
  gradient_checkpointing: false
  compile: false
  log_every: 1
  shard: false
eval:
  on_start: true
  every: 100
  max_batch_tokens: null
  metrics:
  - token_accuracy
  metrics_for: {}
  group_by: []
  normalizer: none
  answer_pattern: null
  generate:
    always: false
    max_new_tokens: 64
    stop: []
    every: null
    max_rows: null
    num_beams: 1
    temperature: 0.0
    top_p: 1.0
    repetition_penalty: null
    samples: 1
  keep_columns: []
checkpoint:
  every: 100
  keep: 1
  best: null
  patience: null
output_dir: run
seed: 0
precision: auto
threads: 1
trackers: []
report: false
task_options: {}
fast_cpu_matmul: true
