"""Which of a model's tensors must be stored to get it back, and putting them back."""

from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from errors import UserError, brief

ADDED = "task_parameters.safetensors"  # Those that a task added to the model. No other loader has a place for them.
_NEW = WeakIdKeyDictionary()  # The parameters that loading the base model again would not give.
_PLANNED_DTYPES: WeakKeyDictionary[Any, torch.dtype] = WeakKeyDictionary()


def mark_as_new(parameters: Iterable[Any]) -> None:
    """They are then stored with an adapter, even if frozen."""
    _NEW.update(dict.fromkeys(parameters))


def is_new(parameter: Any) -> bool:
    return parameter in _NEW


def plan_dtype(model: Any, dtype: torch.dtype) -> None:
    """For a model whose weights are still as they were stored: the type that it will compute in."""
    _PLANNED_DTYPES[model] = dtype


def planned_dtype(model: Any) -> torch.dtype | None:
    return _PLANNED_DTYPES.get(model)


def is_own(model: Any, parameter: Any) -> bool:
    """Whether it is saved with the model. Under an adapter, the base gives the others."""
    return parameter.requires_grad or is_new(parameter) or not hasattr(model, "get_base_model")


def own_tensors(model: Any) -> dict[str, Tensor]:
    """All tensors of a whole model; under an adapter, those that the base does not give. Tied ones appear once."""
    stored = model.state_dict().keys()
    tensors = {name: p.detach() for name, p in model.named_parameters() if is_own(model, p)}
    return tensors | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def restore(model: Any, file: Path) -> None:
    """Copy what `own_tensors` gave back into a model, one tensor at a time."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    try:
        later = load_file(file.with_name(ADDED)) if file.with_name(ADDED).exists() else {}
        with safe_open(file, "pt") as stored:
            for name in [name for name in stored.keys() if name in tensors or not is_added(name, later)]:  # noqa: SIM118
                value = stored.get_tensor(name)
                if name not in tensors or tensors[name].shape != value.shape:
                    raise UserError(
                        f"The weights in {file.parent} do not fit the model, at {name}. Has the model behind "
                        "model.name, or the code that builds it, changed? --overwrite starts afresh."
                    )
                tensors[name].data.copy_(sharded_like(tensors[name], value))
                mark_as_new([tensors[name]])
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {file} ({brief(error)}). Use another checkpoint.") from None


def sharded_like(parameter: Any, whole: Tensor) -> Tensor:
    """This rank's share of `whole`, if the parameter is sharded."""
    if not isinstance(parameter, DTensor):
        return whole
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


def added_parameters(model: Any, known: set[str]) -> dict[str, Any]:
    """The trained parameters that are not among the `known` names, under the names that they have without peft."""
    named = {_unwrapped(name): p for name, p in model.named_parameters() if p.requires_grad and "lora_" not in name}
    known = set(map(_unwrapped, known))
    return {name: parameter for name, parameter in named.items() if name not in known}


def is_added(name: str, added: Container[str]) -> bool:
    return _unwrapped(name) in added


def _unwrapped(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")
