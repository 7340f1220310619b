# Teach a model to multiply with a tool, from a few worked chats. configs/tools_grpo.yaml goes on from here.
task: causal_lm
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 256
  chat_template: samples/tools/template.jinja  # This model's own has no tools.
data:
  train: samples/tools/chats.jsonl
  eval: {products: samples/tools/eval.jsonl}
train: {epochs: 1, batch_size: 4, lr: 2.0e-4}
eval:
  tools: [samples.tools.calculator.multiply]
  max_turns: 2
  metrics: [exact_match]
  answer_pattern: '\d+'
  answer_match: last
  group_by: [wording]
  generate: {max_new_tokens: 40}
output_dir: runs/tools
