"""Work on any model's modules: find its layers, try a call that it may not be built for, and switch its mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer


def layers_of(model: nn.Module) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def in_evaluation_mode(model: nn.Module) -> Iterator[None]:
    was_training = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(was_training[model])  # A model may do more here than set flags.
        for module, training in was_training.items():
            module.training = training


BUILT_OTHERWISE = (AttributeError, LookupError, TypeError, ValueError, RuntimeError, AssertionError)


def attempt(function: Callable[[], Tensor]) -> Tensor | None:
    """Its result, or None if this model is not built for it. A lack of memory says nothing about the model."""
    try:
        return function()
    except torch.OutOfMemoryError:
        raise
    except BUILT_OTHERWISE:
        return None
