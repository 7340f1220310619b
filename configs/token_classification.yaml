task: token_classification
model: {name: distilbert/distilbert-base-uncased}
data:
  train: samples/tagged/train.jsonl
  eval: {tagged: samples/tagged/eval.jsonl}
train: {epochs: 2, batch_size: 16, lr: 1.0e-4}
eval: {every: 12, metrics: [entity_f1]}
output_dir: runs/token_classification
