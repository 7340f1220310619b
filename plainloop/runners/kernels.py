"""model.kwargs.use_kernels: transformers replaces some layers with kernels from the hub, other ones in training."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.console import say
from plainloop.errors import UserError, brief
from plainloop.imports import require
from plainloop.models.lora import has_adapter
from plainloop.runners.probes import own_logits, probing, reproduces

_REMEDY = "Set model.kwargs.use_kernels to false."

_IN_HALF = 3e-2  # The error that rounding to bf16 explains, as a share of the logits' size.


def uses_kernels(model: nn.Module) -> bool:
    return getattr(model, "use_kernels", False)


def check_kernels(model: PreTrainedModel, inputs: dict[str, Tensor]) -> None:
    """Swap them in, now that the model is on its device, and refuse them unless they give the model's own logits."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:  # Not through `eval`, which would swap kernels in unchecked.
        module.training = False
    model = _inner(model)
    if not hasattr(model, "reset_kernels"):
        raise UserError(f"This transformers cannot take its kernels out again to check them. Upgrade it. {_REMEDY}")
    for mode in _each_mode(model):
        with probing(model, inputs) as tolerance:
            model.reset_kernels()
            own = own_logits(model, **inputs)
            _swap_in(model, mode)
            # A kernel may round to half precision inside, whatever it is given.
            if not reproduces(partial(own_logits, model, **inputs), own, max(tolerance, _IN_HALF)):
                raise UserError(f"With the hub's kernels, {type(model).__name__} gives other logits. {_REMEDY}")
    for module, training in modes.items():
        module.training = training
    say(f"Kernels from the hub: {describe_kernels(model)}.")


def describe_kernels(model: PreTrainedModel) -> str:
    model, repositories = _inner(model), set()
    for _ in _each_mode(model):
        found = require("kernels", "model.kwargs.use_kernels").get_kernelized_layers(model)
        repositories |= {str(swapped.repo) for swapped in [*found.layers.values(), *found.funcs.values()]}
    return "; ".join(sorted(repositories)) or "none fits this model and device"


def _inner(model: Any) -> Any:
    return model.get_base_model() if has_adapter(model) else model


def _each_mode(model: PreTrainedModel) -> Iterator[Any]:
    """The kernels for training and those for evaluation are in place in turn. The model ends with those of its mode."""
    mode = require("kernels", "model.kwargs.use_kernels").Mode
    for wanted in (mode.INFERENCE, mode.TRAINING) if model.training else (mode.TRAINING, mode.INFERENCE):
        _swap_in(model, wanted)
        yield wanted


def _swap_in(model: PreTrainedModel, mode: Any) -> None:
    try:
        model.set_use_kernels(True, mode=mode)
    except Exception as error:  # The hub's, or any in the code that came from it.
        raise UserError(f"Cannot load the hub's kernels ({brief(error)}). They need the network. {_REMEDY}") from None
