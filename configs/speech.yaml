task: speech
model: {name: openai/whisper-tiny, language: en}
data:
  train: samples/speech/train.jsonl
  eval: {speech: samples/speech/eval.jsonl}
train: {epochs: 1, batch_size: 4, lr: 5.0e-5}
eval:
  metrics: [wer, cer]
  normalizer: whisper_english
  generate: {max_new_tokens: 128}
output_dir: runs/speech
