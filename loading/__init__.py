"""Files to rows, rows to examples, examples to batches, and the checks before a run."""
