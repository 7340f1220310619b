"""Keep the keys and values of prompts, so that a later prompt that starts alike is computed only from where it parts.

An episode's next prompt starts with its last one. The tokens that it wrote in between run once more, in one pass.
"""

from bisect import bisect_left, insort
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.batch import Batch
from plainloop.runners.attention import run_in_layout
from plainloop.runners.packing import Packed, slots_of_prompts
from plainloop.tensors import send


class PrefixCache:
    """It serves one model, while its weights stay as they are. As a batch runs, it is that batch's layout."""

    def __init__(self) -> None:
        self.prompts: list[tuple[list[int], list[int]]] = []  # In sorted order: the ids, and where each is stored.
        self.layers: list[tuple[Tensor, Tensor]] = []  # Keys and values, [1, heads, tokens, size].

    def run(self, model: PreTrainedModel, batch: Batch, layout: Packed) -> Tensor:
        """As `run_packed`, for a batch of prompts alone. The states of the tokens that were known are 0."""
        device, size = layout.slots.device, self.layers[0][0].shape[2] if self.layers else 0
        prompts = [example.prompt or [] for example in batch.examples]
        rows = slots_of_prompts(batch)
        stored_at = np.full(len(layout.origins), -1)
        for slots, prompt in zip(rows, prompts, strict=True):
            known = self._longest_known(prompt)
            stored_at[slots[: len(known)]] = known
        stored_at[[slots[-1] for slots in rows]] = -1  # Their states are needed.
        new = np.flatnonzero(stored_at < 0)
        stored_at[new] = size + np.arange(len(new))

        self.inner, self.new, self.stored_at = layout, send(new, device), send(stored_at, device)
        self.layer = 0
        positions = layout.origins[self.new] % layout.slots.shape[1]
        states = run_in_layout(model, batch["input_ids"][:, self.new], positions[None], self)[0]
        for slots, prompt in zip(rows, prompts, strict=True):
            insort(self.prompts, (prompt, stored_at[slots].tolist()))
        return states.new_zeros(len(stored_at), states.shape[1]).index_copy_(0, self.new, states)

    def _longest_known(self, prompt: list[int]) -> list[int]:
        """In sorted order, the prompt that shares most with this one is a neighbour."""
        place = bisect_left(self.prompts, (prompt, []))
        neighbours = self.prompts[max(place - 1, 0) : place + 1]
        known = [where[: len(commonprefix([ids, prompt]))] for ids, where in neighbours]  # type: ignore[type-var]
        return max(known, key=len, default=[])

    def make_mask(self, **arguments: Any) -> Tensor:
        return self.inner.make_mask(**arguments)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        """The batch's own layout gets every token's keys, and blank queries for the known ones."""
        if self.layer == len(self.layers):
            self.layers.append((key, value))
        else:
            keys, values = self.layers[self.layer]
            self.layers[self.layer] = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        key, value = (stored.index_select(2, self.stored_at) for stored in self.layers[self.layer])
        self.layer += 1
        queries = query.new_zeros(*query.shape[:2], len(self.stored_at), query.shape[3]).index_copy_(2, self.new, query)
        return self.inner.attend(module, queries, key, value, **arguments).index_select(1, self.new)
