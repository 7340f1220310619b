"""Which of a model's tensors must be stored to get it back, and putting them back."""

from collections.abc import Container, Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from plainloop.config import Model
from plainloop.console import say
from plainloop.errors import UserError, brief
from plainloop.models.origins import find_file

ADDED = "task_parameters.safetensors"  # Those that a task added to the model. No other loader has a place for them.


def mark_as_new(parameters: Iterable[Tensor]) -> None:
    """Loading the base model again would not give these. So they are stored with an adapter, even if frozen."""
    for parameter in parameters:
        vars(parameter)["is_new"] = True


def is_new(parameter: Tensor) -> bool:
    return getattr(parameter, "is_new", False)


def parameter_like(parameter: Tensor, values: Tensor) -> nn.Parameter:
    """One to take its place."""
    other = nn.Parameter(values, parameter.requires_grad)
    if is_new(parameter):
        mark_as_new([other])
    return other


def is_own(model: nn.Module, parameter: Tensor) -> bool:
    """Whether it is saved with the model. Under an adapter, the base gives the others."""
    return parameter.requires_grad or is_new(parameter) or not hasattr(model, "get_base_model")


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All tensors of a whole model; under an adapter, those that the base does not give. Tied ones appear once."""
    stored = model.state_dict().keys()
    tensors = {name: p.detach() for name, p in model.named_parameters() if is_own(model, p)}
    return tensors | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def restore(model: nn.Module, file: Path) -> None:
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


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def sharded_like(parameter: Tensor, whole: Tensor) -> Tensor:
    """This rank's share of `whole`, if the parameter is sharded."""
    if not isinstance(parameter, DTensor):
        return whole
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


def added_parameters(model: nn.Module, loaded_names: set[str]) -> dict[str, str]:
    """The trained parameters that a task has added: each one's name without peft's wrappers, and its whole name."""
    if not loaded_names:  # The task has built the whole model.
        return {}
    known = set(map(_unwrapped, loaded_names))
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad and "lora_" not in name]
    return {_unwrapped(name): name for name in trained if _unwrapped(name) not in known}


def restore_added(model: nn.Module, added: dict[str, str], options: Model) -> None:
    """They get the values that model.name was saved with."""
    file = find_file(options, ADDED)
    for name, value in load_file(file).items() if file else []:
        if name in added and model.get_parameter(added[name]).shape == value.shape:
            model.get_parameter(added[name]).data.copy_(value)
        else:
            say(f"Note: '{options.name}' was trained with a parameter {name}, which this task lacks.")


def save_added(model: nn.Module, added: Container[str], folder: Path) -> None:
    named = {_unwrapped(name): parameter for name, parameter in model.named_parameters()}
    if values := {name: parameter.detach().clone() for name, parameter in named.items() if name in added}:
        folder.mkdir(exist_ok=True)
        save_file(values, folder / ADDED)


def save_own_tensors(model: nn.Module, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    tensors = {name: tensor.contiguous() for name, tensor in own_tensors(model).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def is_added(name: str, added: Container[str]) -> bool:
    return _unwrapped(name) in added


def _unwrapped(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")
