"""model.quantize, through bitsandbytes: frozen weights in 4 bits, and back to plain ones for merging."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from plainloop.config import Model, RunConfig
from plainloop.errors import UserError
from plainloop.imports import require
from plainloop.models.origins import base_of, described_by, find_file

# Beside an adapter: its base is stored plain, and was quantized as it was loaded.
QUANTIZED_BASE = "quantization_config.json"
CANNOT_SHARD = "train.shard and eval.shard cannot share out quantized weights. Turn them off."
NEEDS_LORA = "Quantized weights cannot be trained. Add model.lora: {} to train adapters on them, or only evaluate."


def stored_quantization(options: Model) -> dict[str, Any] | None:
    """How the weights in the model's files are quantized; for an adapter, those of its base."""
    options = base_of(options) or described_by(options)
    file = find_file(options, "config.json")
    return json.loads(file.read_text(encoding="utf-8")).get("quantization_config") if file else None


def _wanted(options: Model) -> dict[str, Any] | None:
    if base_of(options) and (file := find_file(options, QUANTIZED_BASE)):
        return json.loads(file.read_text())
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": options.quantize, "bnb_4bit_use_double_quant": True}
    return nf4 if options.quantize else None


def will_be_quantized(options: Model) -> bool:
    return bool(_wanted(options) or options.kwargs.get("quantization_config") or stored_quantization(options))


def check_quantization(config: RunConfig) -> None:
    """What can be known before the model loads. One that is stored quantized may yet be widened as it does."""
    if _wanted(config.model) and config.asks_to_shard:
        raise UserError(CANNOT_SHARD)
    if config.model.quantize and config.trains and not (config.model.lora or base_of(config.model)):
        raise UserError(NEEDS_LORA)


def quantizing(options: Model, dtype: Any) -> dict[str, Any]:
    """Arguments for from_pretrained. None are needed for a model that is stored so."""
    if not (wanted := _wanted(options)):
        return {}
    require("bitsandbytes", "model.quantize")
    if not (stored := stored_quantization(options)):
        return {"quantization_config": BitsAndBytesConfig(**wanted | {"bnb_4bit_compute_dtype": dtype})}
    if not stored.get("load_in_4bit") or stored.get("bnb_4bit_quant_type") != wanted["bnb_4bit_quant_type"]:
        raise UserError(f"'{options.name}' is already quantized in another way. Remove model.quantize.")
    return {}


def keep_packing(model: nn.Module) -> None:
    """On some CPUs, the first evaluation would repack 4-bit weights for a bf16 kernel that has no backward pass."""
    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":
            vars(layer)["support_avx512bf16_for_cpu"] = False


def settle_quantized(model: PreTrainedModel, dtype: Any) -> None:
    keep_packing(model)
    body = set(model.base_model.modules())
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ != "Linear4bit":
            continue
        layer.compute_dtype = dtype or model.dtype  # A stored model's own would not follow `precision`.
        is_new = getattr(layer.weight, "quant_state", None) is None
        if is_new or layer not in body:  # A classifier's head, which is trained whole.
            from bitsandbytes.functional import dequantize_4bit

            plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            weight = layer.weight.data if is_new else dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.weight, plain.bias = torch.nn.Parameter(weight.to(layer.compute_dtype)), layer.bias
            model.set_submodule(name, plain)


def is_quantized(model: nn.Module) -> bool:
    return getattr(model, "is_quantized", False)


def save_base_config(model: Any, file: Path) -> None:
    """The config of the model under an adapter, such that it fits the files that the model came from."""
    stored = json.loads(model.config.to_json_string())
    if is_quantized(model) and not model.hf_quantizer.pre_quantized:
        file.with_name(QUANTIZED_BASE).write_text(json.dumps(stored.pop("quantization_config"), indent=2))
    file.write_text(json.dumps(stored, indent=2), encoding="utf-8")


def dequantize(model: Any) -> Any:
    """The rounded weights as plain ones, on the CPU, as a GPU may not hold them."""
    transposed = [name for name, layer in model.named_modules() if getattr(layer, "source_cls", None) is Conv1D]
    model = model.to("cpu").dequantize()
    for name in transposed:  # GPT-2's layers.
        linear, plain = model.get_submodule(name), Conv1D(1, 1)
        plain.weight, plain.bias = torch.nn.Parameter(linear.weight.T.contiguous()), linear.bias
        plain.nx, plain.nf = plain.weight.shape
        model.set_submodule(name, plain)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    return model


def true_shape(parameter: Tensor) -> torch.Size:
    return getattr(getattr(parameter, "quant_state", None), "shape", parameter.shape)
