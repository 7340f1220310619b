task: seq2seq
model: {name: google/flan-t5-small, max_length: 512}
data:
  train: samples/tickets/train.jsonl
  eval: {tickets: samples/tickets/eval.jsonl}
  columns: {source: prompt, target: completion}
train: {epochs: 3, batch_size: 16, lr: 1.0e-3}
eval:
  every: 12
  metrics: [rouge, bleu, chrf]
  generate: {max_new_tokens: 16}
output_dir: runs/seq2seq
