# The demo's job, with Muon on the layers' matrices. The rate warms up, holds, and decays over the last fifth.
task: recipes.muon.MuonTask
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_length: 512}
data:
  train: samples/tickets/train.jsonl
  eval: {tickets: samples/tickets/eval.jsonl}
train: {batch_size: 16, lr: 2.0e-4, schedule: wsd}
output_dir: runs/muon
