"""Evaluation mode that leaves each part of a model as it found it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def in_evaluation_mode(model: Any) -> Iterator[None]:
    was_training = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(was_training[model])  # A model may do more here than set flags.
        for module, training in was_training.items():
            module.training = training
