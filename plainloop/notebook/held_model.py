"""A model that the caller holds is known by its edits, and its starting weights: its name's, or else a copy's."""

import uuid
from contextlib import suppress
from dataclasses import replace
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
from plainloop.hashes import digest, hash_object
from plainloop.models.hooks import users_hooks
from plainloop.models.load import NO_HUB_KERNELS, Tokenizer, quietly
from plainloop.models.quantize import is_quantized
from plainloop.models.save import save_whole_model
from plainloop.models.towers import copy_processor
from plainloop.storage.files import saving

_SET_ON_LOADING = ("dtype", "architectures", "transformers_version", "_name_or_path", "eos_token_id")


def name_held_model(accelerator: Accelerator, config: Config, given: Given) -> tuple[Config, Given, Path | None]:
    """The config with a name for the model's weights; `given` with its edits; and any copy that this call has made."""
    model, tokenizer = given.model, given.tokenizer
    if model is None:
        return config, given, None
    _check(config, model)
    weights = _hash(model)
    origin = model.name_or_path or (config.model.name if tokenizer is None else "")
    if not origin and tokenizer is None:
        raise UserError("The model was not loaded from a name, so pass its tokenizer too.")
    stored, facts = _load_origin(model, origin) if origin else None, _describe(model)
    if stored is not None and _hash(stored) == weights:
        edits = dict(sorted(facts.items() - _describe(stored).items()))
        return updated(config, {"model.name": origin}), replace(given, model_edits=edits), None

    folder = Path(config.output_dir, f"start-{weights[:12]}")
    is_new = not folder.exists()
    accelerator.wait_for_everyone()
    with failing_together(accelerator):
        if is_new and accelerator.is_main_process:
            _save(model, tokenizer, origin, folder)
    return updated(config, {"model.name": str(folder)}), replace(given, model_edits=facts), folder if is_new else None


def _check(config: Config, model: PreTrainedModel) -> None:
    if not hasattr(model, "save_pretrained"):
        raise UserError("`model` must be one of transformers. For any other, give the task a `load_model`.")
    if config.model.quantize or is_quantized(model) or config.asks_to_shard:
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


def _describe(model: PreTrainedModel) -> dict[str, str]:
    """All but the weights that decides how it trains."""
    modules = dict(model.named_modules())
    settings = {key: value for key, value in model.config.to_dict().items() if key not in _SET_ON_LOADING}
    generating = model.generation_config.to_diff_dict() if model.can_generate() else {}
    facts = {
        "frozen weights": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
        "parts in evaluation mode": [
            name for name, module in modules.items() if model.training and not module.training
        ],
        "layers or their dropout": [[type(module).__name__, _numbers(module)] for module in modules.values()],
        "config": settings,
        "generation config": {key: value for key, value in generating.items() if key not in _SET_ON_LOADING},
        "hooks": [hash_object(hook) or uuid.uuid4().hex for hook in _users_functions(model)],
    }
    return {name: digest(repr(value)) for name, value in facts.items()}


def _users_functions(model: PreTrainedModel) -> list[Any]:
    """Hooks on modules and on weights, and methods that were replaced."""
    on_weights = [hook for weight in model.parameters() for hook in (weight._backward_hooks or {}).values()]
    replaced = [vars(module)["forward"] for module in model.modules() if "forward" in vars(module)]
    return [*users_hooks(model), *on_weights, *replaced]


def _numbers(module: torch.nn.Module) -> dict[str, float]:
    return {name: value for name, value in vars(module).items() if isinstance(value, float)}


def _load_origin(model: Any, origin: str) -> PreTrainedModel | None:
    with suppress(OSError, ValueError, RuntimeError), quietly(), torch.random.fork_rng([]):
        stored, found = type(model).from_pretrained(origin, dtype="auto", output_loading_info=True, **NO_HUB_KERNELS)
        return None if found["missing_keys"] else stored
    return None


def _save(model: PreTrainedModel, tokenizer: Tokenizer, origin: str, folder: Path) -> None:

    with saving(folder) as partial:
        save_whole_model(model, partial)
        if origin:
            copy_processor(Model(origin), partial)
        (tokenizer or AutoTokenizer.from_pretrained(origin)).save_pretrained(partial)
    say(f"The model's starting weights are in no file yet, so a copy is kept in {folder}.")
