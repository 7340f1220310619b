"""Move values between the host and the device. On a GPU, each read waits for all queued work."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device; but Apple's would read the tensor later, when it may have been freed."""
    return tensor.to(device, non_blocking=torch.device(device).type != "mps")


def send(values: Any, device: torch.device) -> Tensor:
    """A list or an array, on the device, without waiting for it."""
    return to_device(torch.from_numpy(np.asarray(values)), device)


def read(*tensors: Tensor) -> list[Tensor]:
    """Copies on the CPU, for one wait."""
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), tensors[0].device)
    dtype = torch.float32 if device.type == "mps" else torch.float64
    joined = torch.cat([tensor.detach().flatten().to(device, dtype) for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype) for tensor, part in zip(tensors, parts, strict=True)]


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product with this tensor runs in."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
