"""The repeated blocks of a transformers model."""

from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer


def layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
