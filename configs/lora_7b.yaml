# A 7B model on several GPUs: accelerate launch --num_processes 4 train.py --config configs/lora_7b.yaml
# Each GPU holds the frozen model in bf16 (about 15 GB of weights). The token budget is lowered until it fits.
task: causal_lm
model:
  name: Qwen/Qwen2.5-7B-Instruct
  max_length: 2048
  lora: {r: 16, alpha: 32, merge: true}
data:
  train: samples/tickets/train.jsonl
  eval: {tickets: samples/tickets/eval.jsonl}
train: {epochs: 2, batch_size: 64, lr: 1.0e-4, gradient_checkpointing: true}
eval: {every: 100, metrics: [token_accuracy]}
output_dir: runs/lora_7b
