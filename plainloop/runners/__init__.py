"""A runner for each model: its head, the fast paths that it was found to allow, and scoring and generating with it."""
