"""A task for any torch.nn.Module, with no model from the hub and no tokenizer. docs/recipes.md has an example."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch

from plainloop.config import Config
from plainloop.errors import UserError
from plainloop.models.weights import restore
from plainloop.tasks.base import Task


class PlainTask(Task):
    """model.name may name a folder that such a task has saved. Otherwise the model starts as it is built."""

    has_tokenizer = False
    _is_from_the_hub = False

    def __init__(self, config: Config) -> None:
        if config.model.lora or config.model.quantize or config.train.gradient_checkpointing:
            raise UserError(
                "LoRA, quantizing and gradient checkpointing are for models of transformers. Turn them off."
            )
        super().__init__(config)

    @abstractmethod
    def build_model(self) -> torch.nn.Module: ...

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> Any:
        model = self.build_model()
        if self.config.model.name:
            restore(model, Path(self.config.model.name, "model.safetensors"))
        return model
