"""The model, tokenizer or processor that the caller of `fit` holds, as the parts that a task would load."""

import copy
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from plainloop.config import Given
from plainloop.errors import UserError
from plainloop.labels import is_unnamed

_FOR_LOADING = ("dtype", "use_kernels", "ignore_mismatched_sizes")


def held_processor(given: Given) -> Any:
    return given.tokenizer if hasattr(given.tokenizer, "tokenizer") else None


def held_tokenizer(given: Given) -> Any:
    processor = held_processor(given)
    return given.tokenizer if processor is None else processor.tokenizer


def held_config(model: PreTrainedModel) -> PreTrainedConfig:
    """A head counts as having classes of its own once they have names. Until then, the data names them."""
    config = copy.deepcopy(model.config)
    is_named = not all(is_unnamed(str(name)) for name in (config.id2label or {}).values())
    config.architectures = [type(model).__name__] if is_named else []
    return config


def adopt(model: PreTrainedModel, auto_class: Any, arguments: dict[str, Any]) -> PreTrainedModel:
    """Check that the model is of the task's kind, and give it the settings that the task would have loaded it with."""
    wanted: Any = getattr(auto_class, "_model_mapping", {}).get(type(model.config), type(model))
    fits = isinstance(wanted, tuple) or isinstance(model, wanted) or (model.can_generate() and wanted.can_generate())
    if not fits:
        raise UserError(f"This task needs a {wanted.__name__}, and the model is a {type(model).__name__}.")
    classes = arguments.get("num_labels") or len(arguments.get("id2label", ()))
    if classes and classes != model.config.num_labels:
        raise UserError(f"The model's head has {model.config.num_labels} classes, and the data has {classes}.")
    for key in arguments.keys() - set(_FOR_LOADING):
        setattr(model.config, key, arguments[key])
    if getattr(model, "use_kernels", False):  # from_pretrained turns the hub's kernels on by itself, on a GPU.
        model.use_kernels = False
    model.config.dtype = dtype = arguments["dtype"]
    for parameter in model.parameters():  # Buffers, such as rotary frequencies, keep their precision.
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return model
