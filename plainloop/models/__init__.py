"""Loading and saving a model, LoRA, and chat templates."""
