"""Values between the host and the device. On a GPU, each read waits for all queued work, and so does a plain copy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from loading.examples import to_device


def send(values: Any, device: torch.device) -> Tensor:
    """A list or an array, on the device, without waiting for it."""
    return to_device(torch.from_numpy(np.asarray(values)), device)


def read(*tensors: Tensor) -> list[Tensor]:
    """Copies on the CPU, for one wait. A tensor that was read before, and has not changed since, costs none."""
    fresh = [tensor for tensor in tensors if getattr(tensor, "_read_at", -1) != _version(tensor)]
    if fresh:
        device = next((tensor.device for tensor in fresh if tensor.device.type != "cpu"), fresh[0].device)
        dtype = torch.float32 if device.type == "mps" else torch.float64
        joined = torch.cat([tensor.detach().flatten().to(device, dtype) for tensor in fresh]).cpu()
        for tensor, part in zip(fresh, joined.split([tensor.numel() for tensor in fresh]), strict=True):
            vars(tensor).update(_copy=part.view(tensor.shape).to(tensor.dtype), _read_at=_version(tensor) or -1)
    return [vars(tensor)["_copy"] for tensor in tensors]


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version + 1
