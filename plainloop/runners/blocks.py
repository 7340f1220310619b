"""Attention over packed tokens a block at a time, so that a long shared prefix is not laid out again for every row.

Packing puts each token after all that precede it in its rows. So whatever a block of tokens may see lies in that block,
or before the block's first token in that token's row. A block's copy of those keys, and its mask, last only while it
runs: the backward pass makes them again.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plainloop.runners.attention import lacks_grouped_kernel
from plainloop.tensors import to_device


@dataclass
class _Block:
    tokens: slice  # In the packed sequence.
    keys: Tensor  # The slots that they may see. The block's own come last.
    hidden: Tensor | None  # For each token, which of the last keys it must not see. None: all are of one row.


class Blocks:
    def __init__(self, slots: Tensor, origins: Tensor, size: int, device: torch.device) -> None:
        """`slots` and `origins` are `pack`'s, on the CPU."""
        rows, positions = origins // slots.shape[1], origins % slots.shape[1]
        self.positions = to_device(positions, device)
        self.blocks = []
        for start, end, is_a_row in _cut(rows, positions, size):
            keys = torch.cat([slots[rows[start], : positions[start]], torch.arange(start, end)])
            hidden = None
            if not is_a_row:
                hidden = to_device(_hidden(slots, rows[start:end], positions[start:end], keys, positions), device)
            self.blocks.append(_Block(slice(start, end), to_device(keys, device), hidden))

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        """`mask` is the model's own for one row of the batch's width. If that is plain causal, it has one element."""
        window = mask[0, 0] if mask.shape[-1] > 1 else None
        options = {"dropout_p": arguments.get("dropout", 0.0), "scale": arguments.get("scaling")}
        sizes = [block.tokens.stop - block.tokens.start for block in self.blocks]
        outputs = []
        for block, queries in zip(self.blocks, query.split(sizes, 2), strict=True):
            parts = block, queries, key, value, window, options
            if block.hidden is None:
                outputs.append(self._attend_as_a_row(*parts))
            elif torch.is_grad_enabled():
                is_random = bool(options["dropout_p"])
                outputs.append(checkpoint(self._attend, *parts, use_reentrant=False, preserve_rng_state=is_random))
            else:
                outputs.append(self._attend(*parts))
        return torch.cat(outputs)[None]

    def _attend_as_a_row(
        self, block: _Block, query: Tensor, key: Tensor, value: Tensor, window: Tensor | None, options: Any
    ) -> Tensor:
        """As if nothing were shared. The kernel then skips what lies ahead of each token, which a mask cannot."""
        length, shared = len(block.keys), len(block.keys) - query.shape[2]
        if shared:
            query = F.pad(query, (0, 0, shared, 0))
            key, value = (states.index_select(2, block.keys) for states in (key, value))
        else:
            key, value = (states[:, :, block.tokens] for states in (key, value))
        mask = None if window is None else window[:length, :length]
        if mask is not None or lacks_grouped_kernel(query):
            key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
        is_grouped = key.shape[1] < query.shape[1]
        output = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=is_grouped, **options
        )
        return output[0, :, shared:].transpose(0, 1)

    def _attend(
        self, block: _Block, query: Tensor, key: Tensor, value: Tensor, window: Tensor | None, options: Any
    ) -> Tensor:
        # Query heads that share a key head go in as that head's queries, so the keys are not copied for each.
        heads, group, tokens = key.shape[1], query.shape[1] // key.shape[1], query.shape[2]
        mask = value.new_zeros(group, tokens, len(block.keys))
        if block.hidden is not None:
            mask[..., len(block.keys) - block.hidden.shape[1] :].masked_fill_(block.hidden, -torch.inf)
        if window is not None:
            mask.masked_fill_(~window[self.positions[block.tokens]][:, self.positions[block.keys]], -torch.inf)
        key, value = (states.index_select(2, block.keys) for states in (key, value))
        query = query.reshape(1, heads, group * tokens, -1)
        output = F.scaled_dot_product_attention(query, key, value, mask.flatten(0, 1), **options)
        return output.reshape(heads * group, tokens, -1).transpose(0, 1)


def _cut(rows: Tensor, positions: Tensor, size: int) -> list[tuple[int, int, bool]]:
    """Each block's start and end, and whether it runs as a row: a long one does if over a third of it is its own."""
    blocks, done, start = [], 0, 0
    for count in torch.unique_consecutive(rows, return_counts=True)[1].tolist():
        if count >= size and 2 * count > positions[start]:
            blocks += [(first, min(first + size, start), False) for first in range(done, start, size)]
            blocks.append((start, start + count, True))
            done = start + count
        start += count
    return blocks + [(first, min(first + size, start), False) for first in range(done, start, size)]


def _hidden(slots: Tensor, rows: Tensor, positions: Tensor, keys: Tensor, position_of: Tensor) -> Tensor:
    """A token sees the keys in its row, up to itself. The leading keys that all tokens see are left out."""
    distinct, row_of_token = rows.unique(return_inverse=True)
    in_row = slots[distinct][:, position_of[keys]] == keys
    seen_by_all = int(in_row[:, : len(keys) - len(rows)].all(0).sum())
    return ~in_row[row_of_token, seen_by_all:] | (position_of[keys[seen_by_all:]] > positions[:, None])
