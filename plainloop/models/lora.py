"""Adapters, through peft: add LoRA, load any adapter, save one so that it gives the same model back, and merge."""

import copy
import json
import re
from collections.abc import Container, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from plainloop.config import Lora, Model
from plainloop.console import say
from plainloop.errors import UserError, brief, choices
from plainloop.imports import require
from plainloop.models.layers import attempt
from plainloop.models.origins import (
    BASE_CONFIG,
    BASE_HASHES,
    base_of,
    described_by,
    find_file,
    hash_weights,
    is_checkpoint,
    location_of,
)
from plainloop.models.quantize import dequantize, is_quantized, save_base_config
from plainloop.models.weights import is_added, is_new, mark_as_new, own_tensors, restore
from plainloop.source_code import is_defined_in

# Their fused kernel reads out_proj's weight past any adapter, so peft refuses one there.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "get_base_model")


def without_lora_wrapper(model: Any) -> Any:
    """The transformers model inside peft's wrapper, with the adapters in place; unless they act through the wrapper."""
    if not has_adapter(model):
        return model
    settings = model.active_peft_config
    needs_wrapper = settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None)
    return model if needs_wrapper else model.get_base_model()


def embedding_layers(model: PreTrainedModel) -> list[Any]:
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def add_lora(
    model: PreTrainedModel, lora: Lora, task_type: str | None, train_embeddings: bool, whole: Sequence[str] = ()
) -> Any:
    """`whole` names modules to train as they are. A model that has an adapter already goes on with that one."""
    peft = require("peft", "model.lora")
    wanted: dict[str, Any] = {"r": lora.r, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    if has_adapter(model):
        own = {key: getattr(model.active_peft_config, key, None) for key in wanted}
        if own != wanted or lora.target_modules or lora.kwargs:
            say(f"Note: model.name is an adapter, so it keeps its own layers and settings, {own}.")
    else:
        excluded = [] if lora.target_modules else _unfit_layers(model)
        if task_type == "TOKEN_CLS":  # peft trains this head whole, and would then fail to adapt it too.
            excluded += ["classifier", "score"]
        wanted |= _other_settings(peft, lora, taken=[*wanted, "target_modules", "task_type"])
        if whole := [*whole, *wanted.get("modules_to_save", [])]:
            wanted["modules_to_save"] = list(whole)
            names = [name for name, _ in model.named_modules()]
            if unknown := [own for own in whole if not any(f".{own}." in f".{name}." for name in names)]:
                say(f"Note: no module is named {unknown[0]}, so it cannot be trained whole.")
            excluded += [name for name in names if any(f".{own}." in f".{name}." for own in whole)]
        if excluded and (theirs := wanted.pop("exclude_modules", None)):
            excluded += [name for name, _ in model.named_modules() if _is_named(name, theirs)]
        if excluded:
            wanted["exclude_modules"] = "|".join(map(re.escape, excluded))
        try:
            targets = lora.target_modules or "all-linear"
            model = peft.get_peft_model(model, peft.LoraConfig(**wanted, target_modules=targets, task_type=task_type))
        except (ValueError, TypeError) as error:
            key = "model.lora" if lora.kwargs else "model.lora.target_modules"
            raise UserError(f"{key}: {brief(error)}") from None
        _note_unmatched(model, lora.target_modules or [])
    return make_trainable(model, train_embeddings)


def _other_settings(peft: Any, lora: Lora, taken: list[str]) -> dict[str, Any]:
    known = sorted({field.name for field in fields(peft.LoraConfig) if field.init} - set(taken))
    for key in lora.kwargs.keys() - set(known):
        cause = "is set by a key of its own" if key in taken else f"is none of peft's, which are {choices(key, known)}"
        raise UserError(f"model.lora.kwargs: '{key}' {cause}")
    if lora.kwargs.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal"):
        raise UserError(
            "model.lora.kwargs: that init_lora_weights changes the base model, which an adapter cannot save."
        )
    if not isinstance(lora.kwargs.get("modules_to_save", []), list):
        raise UserError("model.lora.kwargs: write modules_to_save as a list, such as [lm_head].")
    return lora.kwargs


def _is_named(name: str, names: str | list[str]) -> bool:
    """As peft has it: by a regular expression, or by the ends of names."""
    return (
        bool(re.fullmatch(names, name)) if isinstance(names, str) else any(f".{name}".endswith(f".{n}") for n in names)
    )


def _note_unmatched(model: Any, wanted: list[str]) -> None:
    """peft objects only if no name matches. It has already taken out those that stand for a mixture's experts."""
    adapted = [f".{name}" for name in model.targeted_module_names]
    for name in wanted:
        if name in model.active_peft_config.target_modules and not any(own.endswith(f".{name}") for own in adapted):
            layers = sorted({own.rpartition(".")[2] for own, _ in model.named_modules() if "lora_" not in own})
            layers = [layer for layer in layers if layer and not layer.isdecimal()]
            say(f"Note: model.lora.target_modules: '{name}' matches no layer. There are {choices(name, layers)}")


def _unfit_layers(model: PreTrainedModel) -> list[str]:
    """The linear layers that "every linear layer" must leave out, as an adapter on them would not work."""
    names = [name for name, layer in model.named_modules() if _only_looks_linear(layer)]
    if model.config.model_type in _MAMBAS:
        names += [name for name, _ in model.named_modules() if name.endswith(".out_proj")]
    return names


def _only_looks_linear(layer: nn.Module) -> bool:
    """Some families build a router or a grouped product on torch's Linear, and return something else."""
    if not isinstance(layer, nn.Linear) or not is_defined_in(type(layer).forward, Path(transformers.__file__).parent):
        return False
    output = attempt(lambda: layer(layer.weight.new_zeros(2, layer.in_features)))
    return not torch.is_tensor(output) or output.shape != (2, layer.out_features)


def make_trainable(model: PreTrainedModel, train_embeddings: bool) -> Any:
    if train_embeddings:  # Added tokens mean nothing until their embeddings are trained.
        for layer in embedding_layers(model):
            layer.requires_grad_(True)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(torch.float32)
            mark_as_new([parameter])  # A task may yet freeze it, and the base does not have it.
    return model


def load_adapter(model: PreTrainedModel, options: Model, task_type: str | None) -> Any:
    peft, described = require("peft", "An adapter as model.name"), described_by(options)
    location = {key: value for key, value in location_of(described).items() if key != "trust_remote_code"}
    settings = peft.PeftConfig.from_pretrained(described.name, **location)
    if task_type and settings.task_type not in (None, task_type):
        raise UserError(
            f"'{options.name}' is an adapter for {settings.task_type}, and this task needs one for {task_type}. "
            "Merge it into its model first (model.lora.merge), and name the result."
        )
    settings.inference_mode = False
    if (
        (file := find_file(described, BASE_HASHES))
        and (base := base_of(options))
        and file.read_text() != json.dumps(hash_weights(base))
    ):
        raise UserError(
            f"'{base.name}' has changed since the adapter '{options.name}' was trained on it. Put that model back. "
            f"To use the adapter on the new weights, delete its {BASE_HASHES}."
        )
    versions = {parameter: parameter._version for parameter in model.parameters()}
    random = {parameter: name for name, parameter in model.named_parameters() if is_new(parameter)}
    if is_checkpoint(options):
        restore(model := peft.get_peft_model(model, settings), Path(options.name, "model.safetensors"))
        return model
    try:
        how = location | {"is_trainable": not settings.is_prompt_learning}
        model = peft.PeftModel.from_pretrained(
            model, described.name, config=settings, strict_adapter_check="ignore", **how
        )
        if not _load_by_name(model, peft.load_peft_weights(described.name, device="cpu", **location)):
            model.load_adapter(described.name, model.active_adapter, strict_adapter_check="error", **how)
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        raise UserError(f"The adapter '{options.name}' does not load onto its base model: {brief(error)}") from None
    if settings.is_prompt_learning:
        model.prompt_encoder.requires_grad_(True)
    replaced = {parameter for parameter, version in versions.items() if parameter._version != version}
    mark_as_new(replaced)
    used = {parameter for name, parameter in model.named_parameters() if ".original_module." not in name}
    if unset := [name for parameter, name in random.items() if parameter in used - replaced]:
        say(f"Note: neither '{options.name}' nor its base model has {', '.join(unset)}, so they start at random.")
        model.random_weights = unset
    return model


def _load_by_name(model: PreTrainedModel, stored: dict[str, Any]) -> bool:
    """Load an adapter whose tensors have the model's own names, and return whether they do.

    peft takes its own second copy of a module for a stray, and in a few families it renames what was right.
    """
    adapter = model.active_adapter
    own, needed = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        as_stored = name.replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}", "")
        own[as_stored] = own[name.replace(f".{adapter}", "")] = tensor
        if adapter in name.split("."):
            needed.add(as_stored)
    if not needed <= stored.keys() <= own.keys() or any(own[name].shape != stored[name].shape for name in stored):
        return False
    with torch.no_grad():
        for name, value in stored.items():
            own[name].copy_(value)
    return True


def save_adapter(model: Any, folder: Path, with_embeddings: bool, but: Container[str] = ()) -> None:
    """peft's files. Weights outside the adapter that the base lacks are added to them, and peft loads those too."""
    model.save_pretrained(folder, save_embedding_layers=with_embeddings)
    (folder / "README.md").unlink(missing_ok=True)  # peft's card is an empty form, with the base's local path.
    peft_knows = {model.active_adapter, "original_module"}
    others = {name: value for name, value in own_tensors(model).items() if not peft_knows & set(name.split("."))}
    others = {name: value for name, value in others.items() if not is_added(name, but)}
    if others and not model.active_peft_config.is_prompt_learning:
        file = folder / "adapter_model.safetensors"
        stored = {name: value.clone() for name, value in load_file(file).items()}  # The file is about to go.
        save_file({name: value.contiguous() for name, value in others.items()} | stored, file, {"format": "pt"})


def save_adapter_configs(model: Any, folder: Path, options: Model) -> None:
    """The base is named so that it is found from any folder, in the revision that was used."""
    base, settings, inner = base_of(options) or options, copy.deepcopy(model.active_peft_config), model.get_base_model()
    settings.base_model_name_or_path = str(Path(base.name).absolute()) if Path(base.name).is_dir() else base.name
    settings.revision, settings.inference_mode = base.kwargs.get("revision"), True
    classes = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
    settings.save_pretrained(folder, auto_mapping_dict=None if settings.task_type else classes)
    save_base_config(inner, folder / BASE_CONFIG)
    if Path(base.name).is_dir():  # A folder's model can be trained on or replaced.
        (folder / BASE_HASHES).write_text(json.dumps(hash_weights(base)))


def merge_adapter(model: Any) -> Any:
    """The adapter folded into a plain model, in place. A layer that shares its weight first gets one of its own."""
    if not hasattr(model.base_model, "merge_and_unload"):
        raise UserError("This kind of adapter cannot be merged into its model. Turn model.lora.merge off.")
    if is_quantized(model):  # peft would round the sum to 4 bits again, which loses much of what was learnt.
        peft, settings = require("peft", "model.lora"), model.active_peft_config
        learnt = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        model = peft.get_peft_model(dequantize(model.unload()), settings)
        peft.set_peft_model_state_dict(model, learnt)
    uses = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    for module in list(model.modules()):
        weight = getattr(getattr(module, "base_layer", None), "weight", None)
        if weight is not None and sum(other is weight for other in uses) > 1:
            module.base_layer.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
            for config in (model.config, model.config.get_text_config(decoder=True)):
                config.tie_word_embeddings = False
    return model.merge_and_unload()
