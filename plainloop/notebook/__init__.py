"""For `fit` in train.py: what a caller in Python holds, to what a run takes, and back."""
