"""The run folder: its identity, checkpoints, models, logs and predictions."""
