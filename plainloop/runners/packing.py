"""Run rows with no padding, and compute a prefix that they share (a system prompt) once.

The model sees one long sequence with each distinct token in it once. Only attention needs to know about rows, so
attention.py hands it to a layout from this file, which lays the tokens out as rows again, and packs the result.
No token ever attends to another row's. The masks are the model's own, sliding windows included, made for the rows.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.batch import Batch, sequences_of
from plainloop.runners.attention import lean_sdpa, run_in_layout, sdpa_mask
from plainloop.tensors import send


def pack(rows: list[list[int]]) -> dict[str, Tensor]:
    """`slots[row, position]` is where a token stands in the packed sequence; `origins` leads back into `slots`."""
    width = max(map(len, rows))
    slots = np.zeros((len(rows), width), dtype=np.int64)
    ids: list[int] = []
    origins: list[int] = []
    previous = None
    # In sorted order, a row shares more with the row before it than with any earlier one.
    for number in sorted(range(len(rows)), key=rows.__getitem__):
        row = rows[number]
        shared = 0
        if previous is not None:
            shared = len(commonprefix([row, rows[previous]]))  # type: ignore[type-var]
            slots[number, :shared] = slots[previous, :shared]
        slots[number, shared : len(row)] = range(len(ids), len(ids) + len(row) - shared)
        slots[number, len(row) :] = slots[number, len(row) - 1]  # Padding on the right, which causal attention ignores.
        ids += row[shared:]
        origins += range(number * width + shared, number * width + len(row))
        previous = number
    return {"input_ids": torch.tensor([ids]), "slots": torch.from_numpy(slots), "origins": torch.tensor(origins)}


def pack_batch(batch: Batch, whole_rows: bool = False) -> Batch | None:
    """A batch of ordinary rows in the packed layout; None if its mask is not plain padding on the right.

    It is made from the tensors as they are now, so any change to them counts. `places` then lead into the packed
    sequence, and `starts` has the row that each prompt for generation is the start of.
    """
    ids, mask, places = (batch.on_cpu(name) for name in ("input_ids", "attention_mask", "places"))
    lengths = mask.sum(1)
    width = ids.shape[1]
    if mask.ndim != 2 or (mask != (torch.arange(width) < lengths[:, None])).any():
        return None
    row_of_target = places // width
    positions = places % width
    if not whole_rows:  # Nothing after a row's last target is computed, nor that target itself: it predicts nothing.
        lengths = torch.ones_like(lengths).scatter_reduce(0, row_of_target, positions + 1, "amax")
    rows, needed = ids.tolist(), lengths.tolist()

    starts = []
    first_row = 0  # Of the example at hand, which may have several.
    for example in batch.examples:
        prompt = example.prompt if example.new_tokens else None
        if prompt and rows[first_row][: len(prompt)] == prompt:  # Nearly always. That row's keys then serve.
            needed[first_row] = max(needed[first_row], len(prompt))
            starts.append(first_row)
        elif prompt:
            starts.append(len(rows))
            rows.append(prompt)
            needed.append(len(prompt))
        first_row += len(sequences_of(example))

    layout = pack([row[:length] for row, length in zip(rows, needed, strict=True)])
    layout["places"] = layout["slots"][row_of_target, positions]
    layout["starts"] = torch.tensor(starts, dtype=torch.long)
    packed = replace(batch, tensors=layout).to(batch["input_ids"].device)
    others = {name: tensor for name, tensor in batch.tensors.items() if name != "attention_mask"}
    return replace(packed, tensors=others | packed.tensors)


def slots_of_prompts(packed: Batch) -> list[np.ndarray]:
    """Where the tokens of each example's prompt stand in a packed batch."""
    rows = packed.on_cpu("slots")[packed.on_cpu("starts")].numpy()
    return [slots[: len(example.prompt or [])] for slots, example in zip(rows, packed.examples, strict=True)]


@dataclass
class Packed:
    """The layout of a packed batch. It can keep keys and values for generation: as `memory`, or as `kept`."""

    slots: Tensor
    origins: Tensor
    attention: Any = None  # Blocks or Varlen. With neither, the tokens are laid out as rows.
    prompts: Tensor | None = None  # The slots of those whose keys and values `memory` gets, as rows.
    memory: dict[int, list[Tensor]] = field(default_factory=dict)
    common: int = 0  # The keys and values of so many tokens, which all prompts start with, are kept once.
    kept: list[tuple[Tensor, Tensor]] | None = None  # If it is a list, it gets each layer's, packed as they are.

    def make_mask(self, **arguments: Any) -> Tensor:
        if hasattr(self.attention, "make_mask"):
            return self.attention.make_mask(**arguments)
        width = self.slots.shape[1]
        mask = sdpa_mask(**arguments | {"q_length": width, "kv_length": width, "attention_mask": None})
        return self.slots.new_ones((1, 1, 1, 1), dtype=torch.bool) if mask is None else mask  # Plain causal needs none.

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        mask = arguments.pop("mask")
        if self.prompts is not None:
            own_slots = self.prompts[:, self.common :]
            shared_slots = self.prompts[:1, : self.common]
            layer = self.memory[len(self.memory)] = []
            for slots in (own_slots, shared_slots):
                layer += [_as_rows(states, slots).contiguous() for states in (key, value)]
        if self.kept is not None:
            self.kept.append((key, value))
        if self.attention is not None:
            return self.attention.attend(query, key, value, mask, **arguments)
        query, key, value = (_as_rows(states, self.slots) for states in (query, key, value))
        output, _ = lean_sdpa(module, query, key, value, mask if mask.shape[-1] > 1 else None, **arguments)
        return output.flatten(0, 1).index_select(0, self.origins)[None]


def _as_rows(states: Tensor, slots: Tensor) -> Tensor:
    """[1, heads, tokens, size] to [rows, heads, width, size]."""
    return states[0].transpose(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)


def run_packed(model: PreTrainedModel, ids: Tensor, layout: Packed) -> Tensor:
    """The last hidden state of each token of a packed batch."""
    positions = layout.origins % layout.slots.shape[1]
    return run_in_layout(model, ids, positions[None], layout)[0]


class Continuation:
    """Generate from the keys and values that scoring left behind, so that no prompt is computed twice."""

    def __init__(self, model: PreTrainedModel, layout: Packed, lengths: list[int], reusable: bool = False) -> None:
        """Unless it is to be `reusable`, the layout's memory is used up."""
        self.model, self.common = model, layout.common
        self.memory = {n: [s.clone() if reusable else s for s in stores[:2]] for n, stores in layout.memory.items()}
        self.starts = [stores[2:] for stores in layout.memory.values()]
        self.lengths = list(lengths)

    def advance(self, tokens: Tensor, keep: list[int]) -> Tensor:
        """Keep only these rows, append a token to each, and return their hidden states."""
        device, rows = tokens.device, len(keep)
        if rows < len(self.lengths):
            moves = [(index, row) for index, row in enumerate(keep) if index != row] or [(0, 0)]
            destinations, sources = send(moves, device).T
            for stores in self.memory.values():
                stores[:] = [store.index_put_((destinations,), store[sources])[:rows] for store in stores]
        self.lengths = [self.lengths[row] + 1 for row in keep]
        self.positions, self.rows = send(self.lengths, device) - 1, torch.arange(rows, device=device)
        self.layers = zip(self.memory.values(), self.starts, strict=True)
        # The first rows are the longest, and few. On a CPU, taking them apart saves reading most of the padding.
        cuts = [max(1, rows // 8), max(2, rows // 4), max(3, rows // 2)] if device.type == "cpu" and rows > 3 else []
        self.parts = [(slice(a, b), max(self.lengths[a:b]) - self.common) for a, b in pairwise([0, *cuts, rows])]
        return run_in_layout(self.model, tokens[:, None], self.positions[:, None], self)[:, 0]

    def make_mask(self, mask_function: Any, **_: Any) -> Tensor:
        first, columns = self.rows[0], torch.arange(max(self.lengths), device=self.rows.device)
        return mask_function(first, first, self.positions[:, None, None, None], columns)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        ((keys, values), start), mask, at = next(self.layers), arguments["mask"], self.positions - self.common
        keys[self.rows, :, at], values[self.rows, :, at] = key[:, :, 0], value[:, :, 0]
        # Query heads that share a key head go in as that head's queries, so the keys are read once and not copied.
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[-1])
        if self.common:
            scaled, width = (
                grouped * (arguments.get("scaling") or query.shape[-1] ** -0.5),
                mask.shape[-1] - self.common,
            )
            with_start = torch.einsum("rhqd,hkd->rhqk", scaled, start[0][0])
            scores = torch.cat([with_start, scaled @ keys[:, :, :width].mT], -1).float().masked_fill(~mask, -torch.inf)
            of_start, of_own = scores.softmax(-1).to(values.dtype).split([self.common, width], -1)
            output = torch.einsum("rhqk,hkd->rhqd", of_start, start[1][0]) + of_own @ values[:, :, :width]
            return output.reshape(len(query), 1, query.shape[1], -1)
        attention = partial(F.scaled_dot_product_attention, scale=arguments.get("scaling"))
        outputs = [
            attention(grouped[part], keys[part, :, :width], values[part, :, :width], mask[part, ..., :width])
            for part, width in self.parts
        ]
        return torch.cat(outputs).reshape(len(query), 1, query.shape[1], -1)
