"""The machinery below train.py and eval_loop.py. docs/extending.md has a map of it."""
