# Put a support message's own routing line above a wrong one.
task: recipes.reranker.Reranker
model: {name: sentence-transformers/all-MiniLM-L6-v2}
data:
  train: samples/pairs/train.jsonl
  eval: {pairs: samples/pairs/eval.jsonl}
  columns: {query: prompt, positive: chosen, negatives: rejected}
train: {epochs: 10, batch_size: 8, lr: 1.0e-4}
eval: {every: 20, group_by: [team]}
output_dir: runs/reranker
