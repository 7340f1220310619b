"""Load a model and its parts by name, add LoRA, and turn the hub's many errors into one."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from config import Lora, Model
from errors import UserError, brief
from imports import require

HUB_ARGUMENTS = ("revision", "subfolder", "trust_remote_code", "cache_dir", "local_files_only")


def load_part(auto_class: Any, options: Model, **arguments: Any) -> Any:
    """`auto_class.from_pretrained`, with those of model.kwargs that say where the files are."""
    location = {key: value for key, value in options.kwargs.items() if key in HUB_ARGUMENTS}
    try:
        return auto_class.from_pretrained(options.name, **location | arguments)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"Cannot load the model '{options.name}': {brief(error)}\nCheck model.name, model.kwargs and the task. "
            "A gated or private model needs `hf auth login`; a first download needs the network."
        ) from None


def load_tokenizer(options: Model) -> Any:
    tokenizer = load_part(AutoTokenizer, options)
    tokenizer.add_tokens(options.add_tokens)
    if template := options.chat_template:
        try:
            tokenizer.chat_template = template if "{" in template else Path(template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"model.chat_template: cannot read it as a UTF-8 file ({brief(error)}).") from None
    return tokenizer


def position_limit(model_config: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    text = model_config.get_text_config()
    positions = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 10**9
    # RoBERTa's family has two positions more than it can use; its tokenizer knows.
    return tokenizer.model_max_length if 0 < positions - tokenizer.model_max_length <= 2 else positions


def add_lora(model: Any, lora: Lora, task_type: str | None, train_embeddings: bool) -> Any:
    peft = require("peft", "model.lora")
    settings = peft.LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules or "all-linear",
        task_type=task_type,
    )
    try:
        model = peft.get_peft_model(model, settings)
    except ValueError as error:
        raise UserError(f"model.lora.target_modules: {brief(error)}") from None
    if train_embeddings:  # Added tokens mean nothing until their embeddings are trained.
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.requires_grad_(True)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(torch.float32)
    return model


def without_lora_wrapper(model: Any) -> Any:
    """The transformers model inside peft's wrapper. The adapters stay in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
