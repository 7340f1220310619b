"""Exact evaluation on any number of processes. This file needs only torch and Accelerate: copy it into any project.

`reduce_rows` takes rows a window at a time. The window is sorted by cost, cut into batches and dealt to the ranks.
Each rank reduces its batches to small results without talking to the others. One gather then brings them together.
"""

import json
import math
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from torch import Tensor

T = TypeVar("T")
_HELP: ContextVar[Callable[[], None] | None] = ContextVar("help", default=None)


def reduce_rows(
    accelerator: Accelerator,
    rows: Iterable[T],
    reduce: Callable[[Any], Iterable[Any]],
    cost: Callable[[T], int] = len,  # type: ignore[assignment]
    budget: int = 16384,
    window: int = 2048,
    plan: Callable[[list[T]], list[list[int]]] | None = None,
    load: Callable[[list[list[T]]], Iterable[Any]] = iter,
) -> Iterator[tuple[T, Any]]:
    """Each row with its result, in the rows' order, on every rank. All ranks must pass the same rows, and read on
    to the end. If one rank fails, all raise its error.

    `reduce` takes a list of rows, and returns for each a small result that JSON can hold. A batch's rows x highest
    `cost` stays within `budget`. To batch in another way, `plan` takes a window and returns this rank's batches, as
    indices in it. To collate ahead of time, `load` takes this rank's batches and yields what `reduce` gets for each.
    """
    remaining = iter(rows)
    while True:
        reduced: list[tuple[int, Any]] = []
        with failing_together(accelerator):
            taken = list(islice(remaining, window))
            costs = [int(cost(row)) for row in taken]
            if plan:
                batches = plan(taken)
            else:
                batches = _share_out(costs, budget, accelerator.num_processes)[accelerator.process_index]
            loaded = load([[taken[index] for index in indices] for indices in batches]) if batches else []
            for indices, batch in zip(batches, loaded, strict=True):
                as_json = json.dumps(list(reduce(batch)), default=to_plain)  # At once, so that no tensor is kept.
                results = json.loads(as_json)
                if len(results) != len(indices):
                    raise ValueError(f"reduce gave {len(results)} results for {len(indices)} rows.")
                reduced += zip(indices, results, strict=True)
        fingerprints = distributed_concat(accelerator, torch.tensor(hash(tuple(costs))))
        if len(fingerprints.unique()) > 1:
            raise RuntimeError("The ranks were given different rows. Each must read all rows, in the same order.")
        if not taken:
            return
        yield from zip(taken, gather_in_order(accelerator, reduced, len(taken)), strict=True)


def to_plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # Tensors, and NumPy's arrays and numbers, have it.
        raise TypeError(f"reduce must return what JSON can hold, not a {type(value).__name__}.")
    return value.tolist()


def _share_out(costs: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """For each rank, its batches, as indices in `costs`."""
    fair_share = math.ceil(sum(costs) / ranks) if ranks > 1 else budget  # So that a few rows keep all ranks busy.
    batches = cut_by_cost(costs, min(budget, fair_share))
    return deal(batches, [len(indices) * max(costs[indices[0]], 1) for indices in batches], ranks)


def cut_by_cost(costs: list[int], budget: int) -> list[list[int]]:
    """Batches of similar cost, costliest first, with rows x highest cost in the budget. A costlier row runs alone."""
    batches: list[list[int]] = []
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        if batches and (len(batches[-1]) + 1) * costs[batches[-1][0]] <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def deal(items: list[T], costs: list[int], ranks: int) -> list[list[T]]:
    """Give each item, costliest first, to the rank with the least work so far."""
    shares: list[list[T]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for position in sorted(range(len(items)), key=lambda position: -costs[position]):
        rank = loads.index(min(loads))
        shares[rank].append(items[position])
        loads[rank] += costs[position]
    return shares


@contextmanager
def failing_together(accelerator: Accelerator | PartialState) -> Iterator[None]:
    """Every rank must enter this. If one raises inside it, all raise that error, and none is left waiting.

    Blocks may nest: a rank that fails in the outer one meets the others at the end of their next inner one.
    """
    failure = sent = None
    try:
        yield
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # Also sys.exit.
        if hasattr(error, "on_every_rank"):  # From a block inside this one.
            raise
        failure = error
        try:
            sent = pickle.loads(pickle.dumps(error))
        except Exception:  # Not every exception survives being sent.
            sent = RuntimeError(repr(error))
        sent.add_note(f"On rank {accelerator.process_index}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    if help_others := _HELP.get():
        help_others()
    failures = [error for error in [failure, *gather_object([sent])] if error is not None]
    if failures:
        vars(failures[0])["on_every_rank"] = True
        raise failures[0]


@contextmanager
def helping_others(function: Callable[[], None]) -> Iterator[None]:
    """Within this, a rank calls `function` before it waits at the end of `failing_together`.

    That is for sharded weights, which the other ranks still need.
    """
    before = _HELP.set(function)
    try:
        yield
    finally:
        _HELP.reset(before)


def gather_in_order(accelerator: Accelerator, reduced: list[tuple[int, Any]], expected: int) -> Iterator[Any]:
    """Gather (index, result) pairs from all ranks, and return the results by index."""
    own_text = json.dumps(reduced, separators=(",", ":"))
    own_bytes = torch.frombuffer(bytearray(own_text.encode()), dtype=torch.uint8)
    all_bytes, sizes = distributed_concat_with_sizes(accelerator, own_bytes, torch.tensor([len(own_bytes)]))
    pairs = []
    for rank_bytes in all_bytes.cpu().split(sizes.tolist()):
        pairs += json.loads(rank_bytes.numpy().tobytes())
    pairs.sort(key=lambda pair: pair[0])
    if [index for index, _ in pairs] != list(range(expected)):
        raise RuntimeError("Not every row came back exactly once. Do all ranks read the same rows in the same order?")
    return (result for _, result in pairs)


def distributed_concat(accelerator: Accelerator, tensor: Tensor) -> Tensor:
    """All ranks' rows, in rank order, on every rank. A rank may have any number of rows, also none.

    Every rank must call this, with the same dtype. A scalar counts as one row.
    """
    tensor = torch.atleast_1d(tensor.detach()).to(accelerator.device)
    if accelerator.num_processes == 1:
        return tensor
    # During the last batch of a prepared loader, gather_for_metrics would cut the result to that batch's remainder.
    in_last_batch = accelerator.gradient_state.end_of_dataloader
    gather = accelerator.gather if in_last_batch else accelerator.gather_for_metrics

    # Ranks can only exchange tensors of one shape. So: exchange shapes, pad to the longest, gather, and trim.
    own_shape = torch.tensor([[*tensor.shape, *[-1] * (16 - tensor.ndim)]], device=accelerator.device)
    shapes = [[size for size in shape if size >= 0] for shape in gather(own_shape).tolist()]
    row_shapes = {tuple(shape[1:]) for shape in shapes if shape[0]} or {tuple(shapes[0][1:])}
    if len(row_shapes) > 1:
        raise ValueError(f"Rows differ in shape across ranks: {shapes}. Use distributed_concat_with_sizes.")
    row_shape = row_shapes.pop()
    counts = [shape[0] for shape in shapes]
    padded = tensor.new_zeros((max(counts), *row_shape))
    if padded.numel() == 0:
        return tensor.new_zeros((sum(counts), *row_shape))
    if len(tensor):
        padded[: len(tensor)] = tensor
    as_bytes = padded.flatten().view(torch.uint8)  # Not every backend takes every dtype.
    gathered = gather(as_bytes).view(tensor.dtype).view(len(counts), *padded.shape)
    return torch.cat([rows[:count] for rows, count in zip(gathered, counts, strict=True)])


def distributed_concat_with_sizes(accelerator: Accelerator, values: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For examples of unequal size: `values` holds them end to end, and `sizes` the length of each.

    Returns the same pair for all ranks; `values.split(sizes.tolist())` gives the examples.
    """
    all_values = distributed_concat(accelerator, values)
    all_sizes = distributed_concat(accelerator, torch.as_tensor(sizes).long())
    if int(all_sizes.sum()) != len(all_values):  # Checked after the gather, so that all ranks fail together.
        raise ValueError(f"The sizes add up to {int(all_sizes.sum())}, but there are {len(all_values)} values.")
    return all_values, all_sizes
