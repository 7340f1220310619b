"""Decode several samples of each prompt together. A prompt's keys are held once, and a sample keeps only its own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.runners.attention import run_in_layout
from plainloop.runners.packing import Packed
from plainloop.tensors import send


class Branches:
    """Row `r` begins as sample `r % samples` of prompt `r // samples`. The layout's memory is left as it is."""

    def __init__(
        self, model: PreTrainedModel, layout: Packed, lengths: list[int], samples: int, new_tokens: int
    ) -> None:
        self.model, self.samples, self.common, self.done = model, samples, layout.common, 0
        self.width = max(lengths)
        self.prompts = [[store[:, :, : self.width - self.common] for store in s[:2]] for s in layout.memory.values()]
        self.starts = [[store[0] for store in stores[2:]] for stores in layout.memory.values()]
        rows, device = len(lengths) * samples, self.starts[0][0].device
        self.own = [[s.new_empty(rows, s.shape[1], new_tokens, s.shape[3]) for s in stores] for stores in self.prompts]
        self.lengths = send(lengths, device)
        self.rows = torch.arange(rows, device=device)  # What each row began as.

    def advance(self, tokens: Tensor, keep: list[int]) -> Tensor:
        """Keep only these rows, append a token to each, and return their hidden states."""
        if len(keep) < len(self.rows):
            moves = [(index, row) for index, row in enumerate(keep) if index != row] or [(0, 0)]
            destinations, sources = send(moves, tokens.device).T
            self.rows = self.rows.index_put((destinations,), self.rows[sources])[: len(keep)]
            for stores in self.own:
                stores[:] = [store.index_put_((destinations,), store[sources])[: len(keep)] for store in stores]
        self.prompt_of_row, self.number_of_row = self.rows // self.samples, self.rows % self.samples
        self.positions = self.lengths[self.prompt_of_row, None] + self.done
        self.done += 1
        self.layers = zip(self.starts, self.prompts, self.own, strict=True)
        return run_in_layout(self.model, tokens[:, None], self.positions, self)[:, 0]

    def make_mask(self, mask_function: Any, **_: Any) -> Tensor:
        """Over the longest prompt's width, and then a row's own tokens."""
        columns = torch.arange(self.width + self.done, device=self.rows.device)
        lengths, is_own = self.lengths[self.prompt_of_row, None], columns >= self.width
        positions = torch.where(is_own, columns - self.width + lengths, columns)
        allowed = mask_function(columns[0], columns[0], self.positions, positions)
        return (allowed & (is_own | (columns < lengths)))[:, None, None]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        (start_keys, start_values), (prompt_keys, prompt_values), own = next(self.layers)
        keys, values = (store[:, :, : self.done] for store in own)
        keys[:, :, -1], values[:, :, -1] = key[:, :, 0], value[:, :, 0]
        # Query heads that share a key head go in as that head's queries.
        scale = arguments.get("scaling") or query.shape[-1] ** -0.5
        queries = query.reshape(len(query), keys.shape[1], -1, query.shape[-1]) * scale

        parts = [
            torch.einsum("rhqd,hkd->rhqk", queries, start_keys),
            self._times_its_prompts(queries, prompt_keys.mT),
            queries @ keys.mT,
        ]
        weights = torch.cat(parts, -1).float().masked_fill(~arguments["mask"], -torch.inf).softmax(-1)
        of_start, of_prompt, of_own = weights.to(values.dtype).split([part.shape[-1] for part in parts], -1)
        output = torch.einsum("rhqk,hkd->rhqd", of_start, start_values)
        output = output + self._times_its_prompts(of_prompt, prompt_values) + of_own @ values
        return output.reshape(len(query), 1, query.shape[1], -1)

    def _times_its_prompts(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[rows, heads, q, a] x [prompts, heads, a, b]. A prompt's rows go in together, so its matrix is read once."""
        _, heads, group, size = rows.shape
        by_prompt = rows.new_zeros(len(matrices), heads, self.samples, group, size)
        by_prompt[self.prompt_of_row, :, self.number_of_row] = rows
        products = (by_prompt.flatten(2, 3) @ matrices).unflatten(2, (self.samples, group))
        return products[self.prompt_of_row, :, self.number_of_row]
