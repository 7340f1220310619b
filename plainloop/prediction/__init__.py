"""For predict.py: what a model is for, rows to answers, and the output file."""
