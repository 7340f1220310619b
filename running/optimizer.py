"""AdamW, and the learning rate as a plain function of the step."""

import math
from typing import Any

import torch

from config import Train


def make_optimizer(model: Any, options: Train) -> torch.optim.AdamW:
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    # Biases and the weights of every kind of norm are vectors. T5's position bias is a table, known by its name.
    decays = {name: parameter.ndim > 1 and "bias" not in name and "norm" not in name for name, parameter in trained}
    groups = [
        {"params": [parameter for name, parameter in trained if decays[name]], "weight_decay": options.weight_decay},
        {"params": [parameter for name, parameter in trained if not decays[name]], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=options.lr, fused=True)


def learning_rate(options: Train, step: int, total_steps: int) -> float:
    """For steps counted from 1. Neither the first nor the last step is wasted on a rate of zero."""
    warmup = math.ceil(options.warmup * total_steps if options.warmup < 1 else options.warmup)
    if step <= warmup:
        return options.lr * step / warmup
    done = (step - warmup - 1) / (total_steps - warmup)
    return (
        options.lr * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[options.schedule]
    )
