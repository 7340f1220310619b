"""train.compile: layer by layer, so that the layers share one graph and keep their names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import counters
from transformers import PreTrainedModel

from plainloop.console import say
from plainloop.models.layers import layers_of


def compile_layers(model: PreTrainedModel) -> None:
    layers: list[Any] = layers_of(model)
    compiled_call = torch.compile(_call, dynamic=True)
    for module in layers or [model.base_model]:
        if layers and module.gradient_checkpointing:  # Around a checkpoint, torch gives up at the first graph break.
            module._gradient_checkpointing_func = partial(module._gradient_checkpointing_func, compiled_call)
        else:
            module.compile(dynamic=True)


def _call(forward: Callable[..., Any], *arguments: Any) -> Any:
    return forward(*arguments)


def note_unless_compiled() -> None:
    """Call it after the first forward pass. torch itself falls back without a word."""
    if not counters["stats"]["unique_graphs"]:
        say("Note: train.compile made no graph of this model, so it runs uncompiled.")
