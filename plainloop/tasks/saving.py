"""All of a saved model's folder but its weights."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from plainloop.models.other_readers import write_chat_settings, write_older_keys


def save_all_parts(task: Any, model: PreTrainedModel, folder: Path) -> None:
    """What the task saves, and then what other programs need to read it alike."""
    task.save_parts(model, folder)
    if task.model_config is None:
        return
    write_older_keys(folder, model.config, task.tokenizer, task.config.model)
    if hasattr(task, "chat"):
        write_chat_settings(folder, model.config, task.chat, task.config.model)
