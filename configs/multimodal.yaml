# The model here is tiny and random, so this runs anywhere and learns little.
# For real work on a GPU: --model.name Qwen/Qwen2-Audio-7B-Instruct --model.lora '{}' --train.lr 1e-4
task: multimodal
model: {name: samples/tiny-audio-chat, max_length: 1024}
data:
  train: samples/mixed/train.jsonl
  eval: {mixed: samples/mixed/eval.jsonl}
train: {epochs: 20, batch_size: 8, lr: 1.0e-2}
eval:
  every: 30
  metrics: []
  metrics_for:
    modality=audio: [wer]
    modality=text: [rougeL]
  normalizer: basic
  generate: {max_new_tokens: 24}
output_dir: runs/multimodal
