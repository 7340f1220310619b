"""What eval_loop.py calls: the plan of batches, a row's record, and the metrics' sums."""
