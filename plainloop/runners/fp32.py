"""Run a model in true fp32, whatever its weights' type and the run's precision."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from plainloop.tensors import HALF_DTYPES


@contextmanager
def in_fp32(model: PreTrainedModel) -> Iterator[None]:
    has_half_weights = any(parameter.dtype in HALF_DTYPES for parameter in model.parameters())
    widened = _Widened() if has_half_weights else nullcontext()
    with torch.autocast(model.device.type, enabled=False), _without_tf32(), widened:
        yield


class _Widened(TorchFunctionMode):
    """Each operation gets its inputs in fp32, so only one weight at a time is ever copied.

    A half-precision tensor also gives its type as fp32, as code may expect a result to have the type of its input.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__get__":  # An attribute, such as a weight's shape.
            value = function(*args)
            return _widen(value) if isinstance(value, torch.dtype) else value
        return function(*tree_map(_widen, args), **tree_map(_widen, kwargs or {}))


def _widen(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in HALF_DTYPES:
        return torch.float32
    if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
        return value.float()
    return value


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has an older switch for this and several newer ones, and raises where they disagree."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    settings = [switch.fp32_precision for switch in switches]
    try:
        older_setting = torch.get_float32_matmul_precision()
    except RuntimeError:  # Only the newer ones were set.
        older_setting = "highest"
    try:
        torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(older_setting)
        for switch, setting in zip(switches, settings, strict=True):
            switch.fp32_precision = setting
