"""Write a model's weights and configs, so that from_pretrained loads the folder. With LoRA it holds the adapter."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from plainloop.config import Model
from plainloop.models.lora import has_adapter, save_adapter, save_adapter_configs
from plainloop.models.weights import save_own_tensors


def save_weights(model: PreTrainedModel, folder: Path, options: Model, added: Container[str]) -> None:
    """`added` names the parameters that a task has added."""
    if has_adapter(model):
        save_adapter(model, folder, with_embeddings=bool(options.add_tokens), but=added)
    elif isinstance(model, PreTrainedModel):
        model.save_pretrained(folder)
    else:
        save_own_tensors(model, folder)


def save_configs(model: Any, folder: Path, options: Model) -> None:
    inner = model.get_base_model() if has_adapter(model) else model
    inner.config.architectures = [type(inner).__name__]
    if has_adapter(model):
        save_adapter_configs(model, folder, options)
    elif not (folder / "config.json").exists():
        model.config.save_pretrained(folder)
    if inner.can_generate():
        inner.generation_config.save_pretrained(folder)
