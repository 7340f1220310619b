"""Default token budgets. On a CPU they are what runs fastest; on a GPU, what fits beside the model.

They are estimates. Training tries its costliest batches first, and evaluation halves a batch that does not fit.
"""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from plainloop.config import RunConfig
from plainloop.hardware.cpu_memory import LARGE
from plainloop.models.layers import cache_bytes
from plainloop.models.quantize import true_shape
from plainloop.models.shards import count_gathered
from plainloop.scores import chunk_rows

_USABLE = 0.85  # Of a GPU's memory. The rest is for the driver, and for gaps between tensors.
_FEWEST = 512
_MOST = 65_536  # Beyond that, a larger batch is no faster.
_MOST_GENERATING = 1_048_576


@dataclass(frozen=True)
class Budgets:
    train: int = 640
    score: int = 3072
    generate: int = 16_384  # Each new token reads all weights, so this gains far more from large batches.


def fixed_budgets(device: torch.device) -> Budgets:
    return Budgets() if device.type == "cpu" else Budgets(16_384, 16_384, 65_536)


def device_memory(device: torch.device) -> int | None:
    """The bytes of a GPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def least_memory(accelerator: Accelerator) -> int | None:
    """That of the smallest GPU, so that all ranks make one plan. Every rank must call this."""
    if (own := device_memory(accelerator.device)) is None:
        return None
    return int(accelerator.gather(torch.tensor([own], device=accelerator.device)).min())


def default_budgets(model: PreTrainedModel, config: RunConfig, device: torch.device, memory: int | None) -> Budgets:
    """Call it under the run's autocast."""
    if not isinstance(getattr(model, "config", None), PreTrainedConfig):
        return fixed_budgets(device)
    if device.type == "cpu" and _is_a_text_encoder(model):
        return _encoder_budgets(model)
    if memory is None:
        return fixed_budgets(device)
    by_layer = config.gathers == "layers"
    shares = PartialState().num_processes if by_layer or (config.gathers and config.trains) else 0
    return budgets_for(model, memory, torch.is_autocast_enabled(device.type), config.trains, shares, by_layer)


def _is_a_text_encoder(model: PreTrainedModel) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids" and not model.can_generate()


def _encoder_budgets(model: PreTrainedModel) -> Budgets:
    """On a CPU, the more tokens the faster, until the widest layer's output becomes a large tensor."""
    head, usual = model.get_output_embeddings(), Budgets()
    widths = [
        module.out_features for module in model.modules() if isinstance(module, torch.nn.Linear) and module is not head
    ]
    tokens = max(usual.train, _rounded(LARGE / 4 / max(widths, default=1), usual.score))
    return Budgets(train=tokens, score=tokens)


def budgets_for(
    model: PreTrainedModel, memory: int, half: bool, trains: bool, shares: int = 0, by_layer: bool = False
) -> Budgets:
    """`shares` is the number of ranks that the model is sharded over, if it is."""
    config, value_bytes = _sizes(model), 2 if half else 4
    layers = getattr(config, "num_hidden_layers", None) or 1
    held: float = sum(_bytes_held(parameter, half, trains) for parameter in model.parameters())
    to_train = to_evaluate = 0  # What a sharded model gathers.
    if shares:
        held = sum(p.numel() * (16 if trains and p.requires_grad else p.element_size()) for p in model.parameters())
        held /= shares
        to_train = 3 * value_bytes * count_gathered(model)  # With FSDP's own buffer, and the gradients.
        to_evaluate = value_bytes * (count_gathered(model) if by_layer else sum(p.numel() for p in model.parameters()))
    logits = 3 * 4 * getattr(config, "vocab_size", 0) * chunk_rows(torch.device("cuda"), trains)
    free = _USABLE * memory - held - logits
    kept: float = activation_bytes(model, value_bytes)
    passing = 2 * kept / layers  # With no backward pass, a layer's activations go when the next has them.
    folded = _folded_bytes(model)
    free -= 2 * folded / layers  # Those of the layer at hand, and their gradient.
    if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        kept, folded = passing + 4 * layers * getattr(config, "hidden_size", 0), 0
    generating = passing + 2 * cache_bytes(config, value_bytes)  # Samples copy the cache.
    return Budgets(
        train=_rounded((free - to_train - folded) / kept, _MOST),
        score=_rounded((free - to_evaluate) / passing, _MOST),
        generate=_rounded((free - to_evaluate) / generating, _MOST_GENERATING),
    )


def _sizes(model: PreTrainedModel) -> Any:
    """The language model's config. Where its layers differ, the first stands for all."""
    config = model.config.get_text_config(decoder=True)
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def _bytes_held(parameter: Tensor, half: bool, trains: bool) -> int:
    """The weight, autocast's copy of it, and its gradient and AdamW's two moments."""
    size = parameter.element_size()
    if half and parameter.dtype == torch.float32:
        size += 2
    if trains and parameter.requires_grad:
        size += 12
    return parameter.numel() * size


def _folded_bytes(model: Any) -> int:
    """peft adds an adapter on experts to a copy of their weights, which is kept for the backward pass."""
    return sum(module.get_param().nbytes for module in model.modules() if type(module).__name__ == "ParamWrapper")


def activation_bytes(model: PreTrainedModel, value_bytes: int) -> int:
    """What a token leaves for the backward pass: about twice the inputs and outputs of every matrix that it meets."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    tables |= set(head.parameters()) if head is not None else set()
    experts = getattr(_sizes(model), "num_experts_per_tok", None) or 2
    # An adapter keeps the input that its frozen layer no longer needs, so it adds nothing.
    weights = [parameter for name, parameter in model.named_parameters() if "lora_" not in name]
    shapes = [true_shape(weight) for weight in weights if weight.ndim > 1 and weight not in tables]
    widths = sum(sum(shape[1:]) * experts if len(shape) == 3 else sum(shape[:2]) for shape in shapes)
    return max(2 * value_bytes * widths, 1)


def _rounded(tokens: float, most: int) -> int:
    return int(min(max(tokens, _FEWEST), most)) // 256 * 256
