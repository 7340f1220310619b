"""Put a model on its device with only this rank's share of each layer. lockstep.py then runs it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from plainloop.models.layers import layers_of, replace_parameters
from plainloop.models.lockstep import Lockstep
from plainloop.models.lora import without_lora_wrapper
from plainloop.models.weights import parameter_like


def has_parts(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "sub_configs", None))


def shardable_layers(model: nn.Module) -> list[Any]:
    """Those that every row passes through, and that share no weight with another."""
    inner = without_lora_wrapper(model)
    has_towers = has_parts(inner) and not inner.config.is_encoder_decoder
    trunk = inner.get_decoder() if has_towers else inner
    found = layers_of(trunk)
    owners: dict[Any, set[Any]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, set()).add(module)
    nested = {module for layer in found for module in layer.modules() if module is not layer}
    found = [layer for layer in found if layer not in nested]
    return [layer for layer in found if all(owners[p] <= set(layer.modules()) for p in layer.parameters())]


def count_gathered(model: nn.Module) -> int:
    """The parameters that a rank holds whole while it runs layer by layer: two layers, and all that is in none."""
    sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in shardable_layers(model)]
    outside = sum(parameter.numel() for parameter in model.parameters()) - sum(sizes)
    return outside + 2 * max(sizes, default=0)


def shard_layers(model: nn.Module, lockstep: Lockstep, will_train: bool) -> None:
    """A share keeps the type that it was loaded in, unless that is wider than any use that will be made of it."""
    layers = shardable_layers(model)
    for layer in layers:
        shares = {}
        for parameter in layer.parameters():
            if parameter.ndim and parameter.is_floating_point():
                is_too_wide = not will_train and parameter.element_size() > lockstep.dtype.itemsize
                dtype = lockstep.dtype if is_too_wide else parameter.dtype
                shares[parameter] = parameter_like(parameter, _share_of(parameter.detach(), lockstep, dtype))
        replace_parameters(layer, shares)
        lockstep.add(layer, is_last=layer is layers[-1])


def _share_of(whole: Tensor, lockstep: Lockstep, dtype: torch.dtype) -> DTensor:
    """As FSDP2 cuts it. Only these rows are read from the file."""
    mesh = lockstep.mesh
    rows = -(-len(whole) // mesh.size())
    own = whole[mesh.get_rank() * rows :][:rows]
    own = own.to(lockstep.device, dtype, copy=True, memory_format=torch.contiguous_format)
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(own, mesh, [Shard(0)], shape=whole.shape, stride=stride)


def place_unsharded(model: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """Move all that is not sharded, with its weights in the run's precision. Returns the weights that it had."""
    stored: dict[Tensor, Tensor] = {p: p.data for p in model.parameters() if not isinstance(p, DTensor)}
    for parameter, data in stored.items():
        parameter.data = data.to(device, dtype if data.is_floating_point() else None)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    return stored
