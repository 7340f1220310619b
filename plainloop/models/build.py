"""The model that a config asks for: its weights in the right type, with any added tokens and adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from plainloop.config import RunConfig
from plainloop.errors import UserError
from plainloop.models.held import adopt
from plainloop.models.load import grow_embeddings, load_as_stored, load_weights
from plainloop.models.lora import add_lora, has_adapter, make_trainable
from plainloop.models.origins import base_of
from plainloop.models.quantize import is_quantized, will_be_quantized


def build_model(
    config: RunConfig,
    auto_class: Any,
    arguments: dict[str, Any],
    frozen_dtype: torch.dtype,
    lora_task: str | None,
    head_modules: Sequence[str],
    vocabulary_size: int,
) -> PreTrainedModel:
    """Weights that are trained are fp32, whatever the checkpoint's type: AdamW loses small updates in bf16."""
    options = config.model
    arguments = arguments | options.kwargs
    arguments.pop("torch_dtype", None)

    def load(dtype: torch.dtype | str) -> PreTrainedModel:
        if config.given.model is None:
            model = load_weights(auto_class, options, lora_task, **arguments | {"dtype": dtype}).train()
        else:
            model = adopt(config.given.model, auto_class, arguments | {"dtype": dtype})
            if not model.training:  # As from_pretrained leaves it. Otherwise, its parts keep their modes.
                model.train()
        if options.add_tokens:
            grow_embeddings(model, vocabulary_size)
        return model

    if options.lora or base_of(options) or (not config.trains and will_be_quantized(options)):
        model = load(frozen_dtype)
    elif config.gathers:
        model = load_as_stored(load, frozen_dtype)
    else:
        model = load(torch.float32)

    if options.lora and options.lora.merge and is_quantized(model) and model.quantization_method != "bitsandbytes":
        raise UserError("Adapters cannot be merged into a model that is quantized so. Turn model.lora.merge off.")
    if config.train.gradient_checkpointing:
        _enable_gradient_checkpointing(model)
    if options.lora:
        return add_lora(model, options.lora, lora_task, bool(options.add_tokens), head_modules)
    if has_adapter(model):
        return make_trainable(model, bool(options.add_tokens))
    return model


def _enable_gradient_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} does not support train.gradient_checkpointing. Turn it off.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})  # The second is its name in earlier versions of transformers.
