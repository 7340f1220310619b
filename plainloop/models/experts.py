"""Run the experts of a mixture in half precision. torch's grouped matrix product has no autocast rule."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from plainloop.tensors import compute_dtype


class _CastWeights:
    """A forward pre-hook. An attribute hides the parameter of its name while the module runs."""

    def __init__(self) -> None:
        self.kept: dict[str, Tensor] | None = None  # During an evaluation, each weight is cast once.

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        casts = {} if self.kept is None or torch.is_grad_enabled() else self.kept
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 and weight.dtype == torch.float32 and compute_dtype(weight) == torch.bfloat16:
                if name not in casts:
                    casts[name] = weight.bfloat16()
                vars(module)[name] = casts[name]

    def __deepcopy__(self, memo: Any) -> "_CastWeights":
        return _CastWeights()


def autocast_experts(model: nn.Module) -> None:
    for module in model.modules():
        if "Experts" in type(module).__name__ and not _casts_of(module):
            module.register_forward_pre_hook(_CastWeights())
            module.register_forward_hook(_restore_weights, always_call=True)


@contextmanager
def casting_experts_once(model: nn.Module) -> Iterator[None]:
    """For as long as the weights do not change."""
    hooks = [hook for module in model.modules() for hook in _casts_of(module)]
    try:
        for hook in hooks:
            hook.kept = {}
        yield
    finally:
        for hook in hooks:
            hook.kept = None


def _casts_of(module: nn.Module) -> list[_CastWeights]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _CastWeights)]


def _restore_weights(module: nn.Module, inputs: Any, output: Any) -> None:
    for name, _ in module.named_parameters(recurse=False):
        vars(module).pop(name, None)
