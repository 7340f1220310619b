"""Put a model in evaluation mode, so that training cannot tell afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from plainloop.models.experts import casting_experts_once
from plainloop.models.layers import in_evaluation_mode
from plainloop.rng import fork_rng

# All but cuDNN's, as in processes.py, for `evaluate` in a user's own loop.
_ATTENTION_KERNELS = [
    kernel for name, kernel in SDPBackend.__members__.items() if name not in ("CUDNN_ATTENTION", "ERROR")
]


@contextmanager
def evaluation_mode(accelerator: Accelerator, model: nn.Module) -> Iterator[None]:
    """On the way out, the mode of each part of the model and every random generator are as they were."""
    with without_gradients(accelerator, model), in_evaluation_mode(model):
        yield


@contextmanager
def without_gradients(accelerator: Accelerator, model: nn.Module) -> Iterator[None]:
    """The same, but each part of the model stays in its mode."""
    device = accelerator.device
    with (
        fork_rng(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.no_grad(),
        accelerator.autocast(),
        casting_experts_once(model),
        sdpa_kernel(_ATTENTION_KERNELS),
    ):
        yield
