"""A run folder, or two, to a verdict and a page. Nothing here needs the model."""
