"""Write a model's weights and configs, so that from_pretrained loads the folder. With LoRA it holds the adapter."""

from collections.abc import Container
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import GenerationConfig, PreTrainedModel

from plainloop.config import Model
from plainloop.models.lora import has_adapter, save_adapter, save_adapter_configs
from plainloop.models.weights import save_own_tensors


def save_weights(model: PreTrainedModel, folder: Path, options: Model, added: Container[str]) -> None:
    """`added` names the parameters that a task has added."""
    if has_adapter(model):
        save_adapter(model, folder, with_embeddings=bool(options.add_tokens), but=added)
    elif isinstance(model, PreTrainedModel):
        save_whole_model(model, folder)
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
        _save_generation_config(inner, folder)


def save_whole_model(model: PreTrainedModel, folder: Path) -> None:
    if not model.can_generate():
        model.save_pretrained(folder)
        return
    with patch.object(model, "generation_config", GenerationConfig()):
        model.save_pretrained(folder)
    _save_generation_config(model, folder)


def _save_generation_config(model: PreTrainedModel, folder: Path) -> None:
    """Its own save_pretrained refuses settings that many published models have, such as a temperature alone."""
    model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
