"""Attention over packed tokens a block at a time, so that a long shared start is not laid out again for every row.

Packing puts each token after all that precede it in its rows. So whatever a block of tokens may see lies in that block,
or before the block's first token in that token's row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loading.examples import to_device


class Blocks:
    def __init__(self, slots: Tensor, origins: Tensor, size: int, device: torch.device) -> None:
        """`slots` and `origins` are `pack`'s, on the CPU."""
        rows, positions = origins // slots.shape[1], origins % slots.shape[1]
        blocks = torch.arange(len(origins)).split(size)
        keys = [torch.cat([slots[rows[block[0]], : positions[block[0]]], block]) for block in blocks]
        self.size, self.key_counts = size, [len(own) for own in keys]
        self.keys, self.slots, self.rows, self.positions = (
            to_device(tensor, device) for tensor in (torch.cat(keys), slots, rows, positions)
        )
        self._prepared: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def make_mask(self, mask_function: Any) -> Tensor:
        """Every block's mask, end to end: a key is in the query's row, and the model's own rule allows it."""
        masks, first = [], self.rows.new_zeros(())
        blocks = self.rows.split(self.size), self.positions.split(self.size), self.keys.split(self.key_counts)
        for rows, positions, keys in zip(*blocks, strict=True):
            at = self.positions[keys]
            allowed = mask_function(first, first, positions[:, None], at) & (at <= positions[:, None])
            masks.append((allowed & (self.slots[rows[:, None], at] == keys)).flatten())
        return torch.cat(masks)[None, None, None]

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        # Query heads that share a key head go in as that head's queries, so the keys are not copied for each.
        heads, group = key.shape[1], query.shape[1] // key.shape[1]
        queries = query[0].unflatten(0, (heads, group)).transpose(1, 2).flatten(1, 2)[None].split(self.size * group, 2)
        keys, values = (states.index_select(2, self.keys).split(self.key_counts, 2) for states in (key, value))
        options = {"dropout_p": arguments.get("dropout", 0.0), "scale": arguments.get("scaling")}
        parts = zip(queries, keys, values, self._masks(mask, group, value.dtype), strict=True)
        output = torch.cat([F.scaled_dot_product_attention(*part, **options) for part in parts], 2)
        return output[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)[None]

    def _masks(self, mask: Tensor, group: int, dtype: torch.dtype) -> list[Tensor]:
        """Made once for all the layers that get this mask."""
        if (key := hash((id(mask), group))) not in self._prepared:
            sizes = [
                len(block) * count for block, count in zip(self.rows.split(self.size), self.key_counts, strict=True)
            ]
            parts = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf).flatten().split(sizes)
            pairs = zip(parts, self.key_counts, strict=True)
            self._prepared[key] = mask, [part.view(-1, count).repeat_interleave(group, 0) for part, count in pairs]
        return self._prepared[key][1]
