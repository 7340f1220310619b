"""A saved model, for other programs."""
