"""Files to rows, rows to examples, and examples to batches."""
