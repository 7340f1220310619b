"""A model that the caller holds is known by its starting weights: its name's, or else a copy in the run folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate import Accelerator
from transformers import AutoTokenizer, PreTrainedModel

from plainloop.config import Config, Given, Model, updated
from plainloop.console import say
from plainloop.errors import UserError
from plainloop.gather import failing_together
from plainloop.models.load import Tokenizer, quietly
from plainloop.models.quantize import is_quantized
from plainloop.models.towers import copy_processor
from plainloop.storage.files import saving


def name_held_model(accelerator: Accelerator, config: Config, given: Given) -> tuple[Config, Path | None]:
    """The config with a name for the model's weights; and their copy, if this call has made one."""
    model, tokenizer = given.model, given.tokenizer
    if model is None:
        return config, None
    _check(config, model)
    weights = _hash(model)
    origin = model.name_or_path or (config.model.name if tokenizer is None else "")
    if not origin and tokenizer is None:
        raise UserError("The model was not loaded from a name, so pass its tokenizer too.")
    if origin and _hash_of_origin(model, origin) == weights:
        return updated(config, {"model.name": origin}), None

    folder = Path(config.output_dir, f"start-{weights[:12]}")
    is_new = not folder.exists()
    accelerator.wait_for_everyone()
    with failing_together(accelerator):
        if is_new and accelerator.is_main_process:
            _save(model, tokenizer, origin, folder)
    return updated(config, {"model.name": str(folder)}), folder if is_new else None


def _check(config: Config, model: PreTrainedModel) -> None:
    if not hasattr(model, "save_pretrained"):
        raise UserError("`model` must be one of transformers. For any other, give the task a `load_model`.")
    if config.model.quantize or is_quantized(model) or config.train.shard:
        raise UserError("A model that you hold cannot be quantized or sharded. Name it in model.name instead.")
    if hasattr(model, "peft_config"):
        raise UserError(
            "The model already has an adapter. To train that further, name its folder in model.name. Or pass "
            "`merge_and_unload()` of it, or load the model again."
        )
    if config.model.kwargs:
        raise UserError("model.kwargs are for from_pretrained, which is not called for a model that you hold.")


def _hash(model: PreTrainedModel) -> str:
    hasher = xxhash.xxh3_128()
    for name, tensor in model.state_dict().items():
        hasher.update(name.encode())
        hasher.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy())
    return hasher.hexdigest()


def _hash_of_origin(model: Any, origin: str) -> str | None:
    with suppress(OSError, ValueError, RuntimeError), quietly(), torch.random.fork_rng([]):
        stored, found = type(model).from_pretrained(origin, dtype="auto", use_kernels=False, output_loading_info=True)
        return None if found["missing_keys"] else _hash(stored)
    return None


def _save(model: PreTrainedModel, tokenizer: Tokenizer, origin: str, folder: Path) -> None:

    with saving(folder) as partial:
        model.save_pretrained(partial)
        if origin:
            copy_processor(Model(origin), partial)
        (tokenizer or AutoTokenizer.from_pretrained(origin)).save_pretrained(partial)
    say(f"The model's starting weights are in no file yet, so a copy is kept in {folder}.")
