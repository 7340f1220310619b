"""What train.py's loop calls: each step's batches, the optimizer, a step's sums, and rollouts."""
