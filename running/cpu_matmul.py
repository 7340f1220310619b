"""Twice the fp32 matrix-multiply rate on AMD processors with AVX-512. Other hardware is left as it is.

torch multiplies with Intel's MKL, which uses only AVX2 on AMD. oneDNN, which torch also ships, uses all there is.
"""

import os
import warnings
from functools import cache

import torch
from torch import Tensor


@cache  # Once only; and the kernels stay registered for as long as the library object lives.
def use_fastest_cpu_matmul() -> torch.library.Library | None:
    is_amd = torch.cpu.get_capabilities().get("sse4a")  # No other maker has this instruction set.
    if not (is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()):
        return None
    # Two caches keep code for 1024 shapes. Every batch has new ones, and the entries fragment the heap.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being replaced.
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library


def _pays(left: Tensor, right: Tensor) -> bool:
    """A call to oneDNN has a fixed cost, which small matrices do not earn back."""
    matrices = left.ndim == right.ndim == 2 and left.shape[1] == len(right) and len(left) > 0
    return matrices and left.dtype == right.dtype == torch.float32 and max(len(left), 16) * right.numel() >= 2**22


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if _pays(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return torch.mm(left, right, out=left.new_empty(0))  # With `out`, it is another kernel: torch's own.


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _pays(left, right) and beta == alpha == 1 and bias.dtype == left.dtype:
        return _mm(left, right).add_(bias)
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))
