"""What the tasks share: loading a model, chat targets, the chunked head, packing and generation."""
