"""Evaluation that counts every row once, in flat memory, with the same result on any number of processes.

A set is taken a window at a time. The window is sorted by length, cut into batches and dealt to the ranks. Each
rank reduces its batches to small records without talking to the others. One gather then brings them together.
"""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import Tensor

from console import progress_bar
from loading.batches import chunks, cut, deal, load_batches, padded_size
from loading.examples import Example
from loading.sets import ExampleSet
from metrics import Record
from metrics.scoreboard import EvalResult, Scoreboard
from running.memory import BatchScorer, eval_budget
from running.modes import evaluating
from saving.files import json_lines
from tasks.base import Task

WINDOW_ROWS = 2048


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
    row_shape, counts = row_shapes.pop(), [shape[0] for shape in shapes]
    padded = tensor.new_zeros((max(counts), *row_shape))
    if padded.numel() == 0:
        return tensor.new_zeros((sum(counts), *row_shape))
    if len(tensor):
        padded[: len(tensor)] = tensor
    # Sent as bytes, as not every backend takes every dtype.
    gathered = gather(padded.flatten().view(torch.uint8)).view(tensor.dtype).view(len(counts), *padded.shape)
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


def evaluate(
    accelerator: Accelerator,
    model: Any,
    task: Task,
    data: ExampleSet,
    predictions: Path | None = None,
    generate: bool = True,
) -> EvalResult:
    """Score one set. Every rank must call this, and all get the same result. The model is left as it was.

    `predictions` names a file that gets a line per row. With `generate=False`, metrics on text are skipped.
    """
    started = time.perf_counter()
    model = accelerator.unwrap_model(model)  # DDP's wrapper would wait for ranks that have no batch.
    scoreboard = Scoreboard(task.config, data.name)
    total = None if data.source.streamed else data.summary.examples
    with (
        evaluating(accelerator, model, task),
        json_lines(predictions if accelerator.is_main_process else None) as write,
        progress_bar(f"Evaluating {data.name}", total, "row", leave=False, delay=1) as bar,
    ):
        scorer = BatchScorer(model, task, accelerator.device)
        for rows in chunks(plan_rows(data, task, scoreboard, generate), WINDOW_ROWS):
            window = [example for row in rows for example in row]
            places = {id(example): place for place, example in enumerate(window)}
            batches = my_batches(accelerator, task, window)
            reduced: list[tuple[int, Any]] = []
            for examples, batch in zip(batches, load_batches(accelerator, task, batches), strict=True):
                reduced += zip([places[id(example)] for example in examples], scorer(batch), strict=True)
                bar.update(len(examples) * accelerator.num_processes)
            results = gather_in_order(accelerator, reduced, len(window))
            if accelerator.is_main_process:
                for row in rows:
                    write(scoreboard.add(to_record(row, [next(results) for _ in row])))
    [result] = broadcast_object_list([scoreboard.result() if accelerator.is_main_process else None])
    return replace(result, seconds=time.perf_counter() - started, lost=dict(data.summary.lost))


def plan_rows(data: ExampleSet, task: Task, scoreboard: Scoreboard, generate: bool) -> Iterator[list[Example]]:
    """The examples of each row (a long text has several), marked with how many tokens to generate."""
    options = task.config.eval.generate
    for number, (_, examples) in enumerate(groupby(data, key=lambda example: example.index)):
        *_, last = row = list(examples)
        allowed = generate and last.prompt and number < (options.max_rows or math.inf)
        if allowed and (options.always or not last.labelled or scoreboard.needs_text(last.group)):
            last.new_tokens = min(options.max_new_tokens, task.position_limit - len(last.prompt or []))
        yield row


def my_batches(accelerator: Accelerator, task: Task, window: list[Example]) -> list[list[Example]]:
    """Every rank makes the same plan, and takes its own share."""
    batches = []
    for generating in (False, True):
        examples = [example for example in window if bool(example.new_tokens) == generating]
        fair_share = math.ceil(sum(example.cost for example in examples) / accelerator.num_processes)
        budget = eval_budget(task.config, accelerator.device, generating)
        batches += cut(examples, budget if accelerator.num_processes == 1 else min(budget, fair_share))
    shares = deal(batches, [padded_size(batch) for batch in batches], accelerator.num_processes)
    return shares[accelerator.process_index]


def gather_in_order(accelerator: Accelerator, reduced: list[tuple[int, Any]], expected: int) -> Iterator[Any]:
    """Gather (place, result) pairs from all ranks, and return the results by place."""
    messages = [json.dumps(pair, separators=(",", ":")).encode() for pair in reduced]
    own = torch.frombuffer(bytearray(b"".join(messages)), dtype=torch.uint8) if messages else torch.ByteTensor()
    values, sizes = distributed_concat_with_sizes(accelerator, own, torch.tensor([len(text) for text in messages]))
    pairs = [json.loads(part.numpy().tobytes()) for part in values.cpu().split(sizes.tolist())]
    pairs.sort(key=lambda pair: pair[0])
    if [place for place, _ in pairs] != list(range(expected)):
        raise RuntimeError("Not every row came back exactly once. Do all ranks read the same rows in the same order?")
    return (result for _, result in pairs)


def to_record(examples: list[Example], results: list[dict[str, Any]]) -> Record:
    """Join the results of a row's examples: sums add up, and the last example gives the rest."""
    last = examples[-1]
    record = Record(last.index, last.hash, reference=last.reference, group=last.group, row=last.row, **results[-1])
    record.tokens = sum(example.targets for example in examples)
    for result in results[:-1]:
        record.loss += result["loss"]
        record.values = {name: value + result["values"][name] for name, value in record.values.items()}
    return record
