"""Values between the host and the device. On a GPU, each read waits for all queued work, and so does a plain copy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from loading.examples import to_device

_COPIES = WeakIdKeyDictionary()  # For each tensor that was read: its copy, and its version at the time.


def send(values: Any, device: torch.device) -> Tensor:
    """A list or an array, on the device, without waiting for it."""
    return to_device(torch.from_numpy(np.asarray(values)), device)


def read(*tensors: Tensor) -> list[Tensor]:
    """Copies on the CPU, for one wait. A tensor that was read before, and has not changed since, costs none."""
    fresh = [tensor for tensor in tensors if not _has_copy(tensor)]
    if fresh:
        device = next((tensor.device for tensor in fresh if tensor.device.type != "cpu"), fresh[0].device)
        dtype = torch.float32 if device.type == "mps" else torch.float64
        joined = torch.cat([tensor.detach().flatten().to(device, dtype) for tensor in fresh]).cpu()
        parts = joined.split([tensor.numel() for tensor in fresh])
        for tensor, part in zip(fresh, parts, strict=True):
            version = None if tensor.is_inference() else tensor._version
            _COPIES[tensor] = part.view(tensor.shape).to(tensor.dtype), version
    return [_COPIES[tensor][0] for tensor in tensors]


def _has_copy(tensor: Tensor) -> bool:
    if tensor not in _COPIES or tensor.is_inference():  # Such a tensor does not count its changes.
        return False
    _, version = _COPIES[tensor]
    return version == tensor._version
