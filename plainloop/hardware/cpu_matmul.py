"""Faster fp32 matrix products on x86 processors. Other hardware is left as it is.

torch multiplies with Intel's MKL, which is slow on thin matrices, and on AMD never uses AVX-512. oneDNN, which torch
also ships, is then up to twice as fast. So it gets all larger products on AMD, and on Intel the thin ones of decoding.
"""

import os
import warnings
from functools import cache

import torch
from torch import Tensor

from plainloop.console import say
from plainloop.hardware.cpu_memory import keep_large_tensors_off_the_heap


@cache  # Once only; and the kernels stay registered for as long as the library object lives.
def use_fastest_cpu_matmul() -> torch.library.Library | None:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return None
    _keep_memory_flat()
    if not _agrees():
        say("Note: this torch lacks the oneDNN product that we use, or it differs. torch's own is used.")
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being replaced.
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library


@cache
def _is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # No other maker has this instruction set.


def _agrees() -> bool:
    """The operator is private, so any version of torch may drop or change it."""
    left, right = torch.randn(2, 192, 192, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    try:
        pairs = [(left, right), (left.T, right.T), (left[:, ::2], right[::2])]
        results = [(_onednn(a, b), a @ b) for a, b in pairs] + [(_onednn(left, right, left[0]), left @ right + left[0])]
        return all(torch.allclose(ours, own, atol=1e-3) for ours, own in results)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if not right.T.is_contiguous():  # On a slice or an expanded tensor, oneDNN is a thousand times slower.
        right = right.contiguous()
    left = left[None].contiguous()[0]  # With two dimensions, torch would transpose it on one thread.
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _keep_memory_flat() -> None:
    """oneDNN caches code for each shape. Every batch has new shapes, and the entries fragment the heap."""
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    keep_large_tensors_off_the_heap()


def _pays(left: Tensor, right: Tensor) -> bool:
    """A call to oneDNN has a fixed cost, which small matrices do not earn back."""
    matrices = left.ndim == right.ndim == 2 and left.shape[1] == len(right) and len(left) > 0
    is_thin = matrices and 8 <= len(left) <= 64 and right.T.is_contiguous()
    if not (is_thin or _is_amd()):
        return False
    return matrices and left.dtype == right.dtype == torch.float32 and max(len(left), 16) * right.numel() >= 2**22


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if _pays(left, right):
        return _onednn(left, right)
    return torch.mm(left, right, out=left.new_empty(0))  # With `out`, it is another kernel: torch's own.


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _pays(left, right) and beta == alpha == 1 and bias.dtype == left.dtype:
        is_one_row = bias.shape == right.shape[1:] and bias.is_contiguous()
        return _onednn(left, right, bias) if is_one_row else _onednn(left, right).add_(bias)
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))
