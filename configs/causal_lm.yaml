# The demo: teach a small chat model to route support messages.
task: causal_lm
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 512
data:
  train: samples/tickets/train.jsonl
  eval: {tickets: samples/tickets/eval.jsonl}
train: {epochs: 2, batch_size: 16, lr: 2.0e-4}
eval:
  every: 12
  metrics: [token_accuracy, exact_match]
  group_by: [team]
  generate: {max_new_tokens: 64}  # Enough for most of the untrained model's answers to end.
output_dir: runs/demo
