"""Work on any model's modules: find its layers, try a call that it may not be built for, and switch its mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer


def layers_of(model: nn.Module) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def cache_bytes(config: Any, value_bytes: int) -> int:
    """A token's keys and values, in all layers."""
    heads, width = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", 0)
    if isinstance(heads, int):
        width = (getattr(config, "num_key_value_heads", 0) or heads) * (
            getattr(config, "head_dim", 0) or width // heads
        )
    return 2 * (getattr(config, "num_hidden_layers", None) or 1) * width * value_bytes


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


@contextmanager
def setting_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """For a while, in front of a method or of an attribute."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def replace_parameters(model: nn.Module, new: dict[Any, Any]) -> None:
    """Wherever the model holds a key of `new`, tied or not, it gets the value."""
    for module in model.modules():
        for name, parameter in module._parameters.items():
            module._parameters[name] = new.get(parameter, parameter)


@contextmanager
def replacing_parameters(model: nn.Module, new: dict[Any, Any]) -> Iterator[None]:
    try:
        replace_parameters(model, new)
        yield
    finally:
        replace_parameters(model, {value: key for key, value in new.items()})


BUILT_OTHERWISE = (AttributeError, LookupError, TypeError, ValueError, RuntimeError, AssertionError)


def attempt(function: Callable[[], Tensor]) -> Tensor | None:
    """Its result, or None if this model is not built for it. A lack of memory says nothing about the model."""
    try:
        return function()
    except torch.OutOfMemoryError:
        raise
    except BUILT_OTHERWISE:
        return None
