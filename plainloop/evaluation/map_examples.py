"""For `before_scoring`: run the model over examples of the task's choice, such as a pool of passages."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from plainloop.batch import Batch, Example
from plainloop.chunks import chunks
from plainloop.gather import distributed_concat

_WINDOW = 8192
# Runs a function of a batch on this rank's share of some examples. Returns each result by its example's index.
RunShare = Callable[[Callable[[Batch], list[Any]], list[Example]], dict[int, Any]]


def map_examples(
    accelerator: Accelerator, run_share: RunShare, function: Callable[[Batch], Tensor], examples: list[Example]
) -> Tensor:
    """`function` gives a row for each example of a batch. Every rank gets all rows, in order, on its device."""
    parts = []
    for window in chunks(examples, _WINDOW):
        mine = run_share(lambda batch: list(function(batch).float()), window)
        rows = distributed_concat(accelerator, torch.stack(list(mine.values())) if mine else torch.empty(0))
        indices = distributed_concat(accelerator, torch.tensor(list(mine), dtype=torch.long))
        parts.append(rows[indices.argsort()])
    return torch.cat(parts)
