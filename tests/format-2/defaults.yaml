model: {name: model}
data: {train: train.jsonl, eval_fraction: 0.3}
train: {max_steps: 2, batch_size: 5, lr: 0.003, warmup: 0, schedule: constant}
eval: {metrics: [exact_match]}
checkpoint: {keep: 1}
seed: 3
threads: 1
report: false
output_dir: defaults-88060dd
