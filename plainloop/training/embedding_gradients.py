"""Add a micro-batch's gradient to an embedding table's, without making a whole table of zeros for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def adding_rows_in_place(model: nn.Module) -> Iterator[None]:
    """For a forward pass whose backward pass follows at once. It pays on a CPU alone.

    A table that already has a gradient gets a sparse one, which torch adds to it. So `.grad` is always dense.
    """
    tables: list[Any] = [module for module in model.modules() if _has_a_gradient_to_add_to(module)]
    try:
        for table in tables:
            table.sparse = True
        yield
    finally:
        for table in tables:
            table.sparse = False


def _has_a_gradient_to_add_to(module: nn.Module) -> bool:
    if type(module) is not torch.nn.Embedding or module.sparse or module.scale_grad_by_freq:
        return False
    weight = module.weight
    return type(weight) is torch.nn.Parameter and weight.device.type == "cpu" and weight.grad is not None
