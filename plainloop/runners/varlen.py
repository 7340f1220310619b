"""Attention over a packed batch in one call of torch's variable-length FlashAttention kernel.

Each row's own tokens are one sequence of queries. Its keys are those of its whole row, gathered, so a shared prefix
is computed once and read by all. With fewer queries than keys, the kernel takes the queries for the last tokens.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

from plainloop.runners.blocks import Blocks
from plainloop.runners.packing import pack
from plainloop.tensors import HALF_DTYPES, compute_dtype, to_device

_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # From torch 2.12 on.


def has_varlen_kernel(weight: Tensor) -> bool:
    """It needs half precision, and a GPU from Ampere on. Call this under the run's autocast."""
    is_half = compute_dtype(weight.new_empty(0, dtype=weight.dtype)) in HALF_DTYPES
    return weight.is_cuda and is_half and torch.cuda.get_device_capability(weight.device)[0] >= 8


def suits_varlen(slots: Tensor, origins: Tensor) -> bool:
    """False where a long prefix would be gathered for so many rows that its copies outweigh the layer's own work."""
    _, lengths, _ = _sequences(slots, origins)
    return int(lengths.sum()) <= max(2**18, 8 * len(origins))


class Varlen:
    def __init__(self, slots: Tensor, origins: Tensor, device: torch.device) -> None:
        """`slots` and `origins` are `pack`'s, on the CPU."""
        self.slots, self.origins = slots, origins
        rows, lengths, own_lengths = _sequences(slots, origins)
        keys = slots[rows][torch.arange(slots.shape[1]) < lengths[:, None]]
        self.keys = to_device(keys, device)
        self.query_starts = to_device(F.pad(own_lengths.cumsum(0), (1, 0)).int(), device)
        self.key_starts = to_device(F.pad(lengths.cumsum(0), (1, 0)).int(), device)
        self.most_queries = max(int(own_lengths.max()), 2)  # A size of 1 would be compiled anew.
        self.most_keys = max(int(lengths.max()), 2)
        self.gathers_again = len(keys) > 3 * len(origins)  # In the backward pass, as the copies are too many to keep.

    def make_mask(self, local_size: int | None = None, **_: Any) -> Tensor:
        """An empty tensor, which the model hands on to `attend`. Its width is the sliding window, or 0."""
        return torch.empty(1, 1, 0, local_size or 0, dtype=torch.bool, device=self.keys.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        """The states are [1, heads, tokens, size]."""
        window = mask.shape[-1]
        if arguments.get("dropout"):  # The kernel has none.
            return self.attend_in_blocks(query, key, value, window, **arguments)
        parts = query, key, value, window, arguments.get("scaling")
        if self.gathers_again and torch.is_grad_enabled():
            return checkpoint(self._attend, *parts, use_reentrant=False, preserve_rng_state=False)
        return self._attend(*parts)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None) -> Tensor:
        query = query[0].transpose(0, 1).contiguous()
        key, value = self._gather(key), self._gather(value)
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1, 0)}
        if _TAKES_GROUPS:
            options["enable_gqa"] = True
        else:
            key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        starts, longest = (self.query_starts, self.key_starts), (self.most_queries, self.most_keys)
        output: Any = varlen.varlen_attn(query, key, value, *starts, *longest, **options)
        return output[None]

    def _gather(self, states: Tensor) -> Tensor:
        by_token = states[0].transpose(0, 1)
        if states.requires_grad:  # A prefix's gradient is a sum over its rows, which half precision would blur.
            by_token = by_token.float()
        return by_token.index_select(0, self.keys).to(states.dtype)

    @torch.compiler.disable
    def attend_in_blocks(self, query: Tensor, key: Tensor, value: Tensor, window: int, **arguments: Any) -> Tensor:
        width = self.slots.shape[1] if window else 1
        mask = torch.ones(1, 1, width, width, dtype=torch.bool, device=query.device).tril().triu(1 - (window or 1))
        return Blocks(self.slots, self.origins, 1024, query.device).attend(query, key, value, mask, **arguments)


def _sequences(slots: Tensor, origins: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that have tokens of their own, in the packed order; their lengths; and how many are their own."""
    rows, own_lengths = torch.unique_consecutive(origins // slots.shape[1], return_counts=True)
    last_tokens = origins[own_lengths.cumsum(0) - 1]
    return rows, last_tokens % slots.shape[1] + 1, own_lengths


def check_varlen_kernel(weight: Tensor) -> None:
    """Forward and backward, on random states, where any wrong key shows. Raises if the kernel fails or differs."""
    layout = pack([[1] * 150, [1] * 140 + [2] * 7, [1, 1, 3], [4] * 30])
    attention = Varlen(layout["slots"], layout["origins"], weight.device)
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(1, heads, len(layout["origins"]), 64, generator=generator) for heads in (4, 2, 2)]
    query, key, value = states = [part.to(weight.device, compute_dtype(weight)).requires_grad_() for part in drawn]
    for window in (0, 5):
        with torch.enable_grad():
            ours = attention.attend(query, key, value, attention.make_mask(window), scaling=0.2)
            own = attention.attend_in_blocks(query, key, value, window, scaling=0.2)
            results = [[output, *torch.autograd.grad(output.square().sum(), states)] for output in (ours, own)]
        for found, wanted in zip(*results, strict=True):
            if not (found - wanted).float().norm() <= 0.03 * wanted.float().norm():
                raise RuntimeError("the kernel gives other results than plain attention.")
