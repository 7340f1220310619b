"""The plan of an evaluation: which rows get text, which form a window, and which rank scores which batch."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

from accelerate import Accelerator
from accelerate.utils import gather_object

from plainloop.batch import Example
from plainloop.config import Eval
from plainloop.data.batching import cut, padded_size
from plainloop.data.prefixes import computed, cut_sharing, shared_prefix, widened
from plainloop.evaluation.catalog import SetMetrics
from plainloop.gather import deal, failing_together
from plainloop.hardware.budgets import Budgets
from plainloop.hashes import digest
from plainloop.tasks.base import Task

WINDOW_EXAMPLES = 2048
EncodedRow = list[Example]  # A long text is several examples.


def plan_rows(data: Iterable[Example], task: Task, metrics: SetMetrics, generate: bool) -> Iterator[EncodedRow]:
    """Each row's examples, marked with how many tokens to generate."""
    options = task.config.eval.generate
    most_rows = (options.max_rows or math.inf) if generate else 0
    for number, (_, pieces) in enumerate(groupby(data, key=lambda example: example.index)):
        row = list(pieces)
        wants_text = options.always or not row[-1].labelled or metrics.need_text(row[-1].group)
        yield mark_row(row, task, wants_text and number < most_rows)


def mark_row(row: EncodedRow, task: Task, wants_text: bool) -> EncodedRow:
    config, last = task.config, row[-1]
    for piece, example in enumerate(row):
        example.seed = config.seed, 0, example.index, piece
    if wants_text and last.prompt:
        last.new_tokens = min(config.eval.generate.max_new_tokens or 0, task.position_limit - len(last.prompt))
    return row


def windows(accelerator: Accelerator, task: Task, rows: Iterator[EncodedRow]) -> Iterator[list[EncodedRow]]:
    """Whole rows, a few thousand examples at a time. Every rank must read on to the end."""
    size = min(WINDOW_EXAMPLES, task.rows_at_once * accelerator.num_processes)
    while True:
        window: list[EncodedRow] = []
        costs: list[int] = []
        with failing_together(accelerator):
            while len(costs) < size and (row := next(rows, None)):
                window.append(row)
                costs += [example.cost for example in row]
        if len(set(gather_object([digest(costs)]))) > 1:
            raise RuntimeError("The ranks were given different rows. Each must read all rows, in the same order.")
        if not window:
            return
        yield window


def rank_indices(
    accelerator: Accelerator, examples: list[Example], options: Eval, budgets: Budgets, shares_prefixes: bool
) -> list[list[int]]:
    """This rank's batches, as indices into `examples`. Every rank makes the same plan, and takes its own share."""
    ranks = accelerator.num_processes
    scored = [example for example in examples if not example.new_tokens]
    generating = [example for example in examples if example.new_tokens]
    for example in generating if shares_prefixes else []:
        example.samples = options.generate.samples  # They are decoded together, so each takes room in the batch.

    batches, sizes = [], []
    for part, default_budget in ((scored, budgets.score), (generating, budgets.generate)):
        prefix = shared_prefix(part) if shares_prefixes else 0
        budget = options.max_batch_tokens or widened(default_budget, prefix)
        if ranks > 1:  # So that a few rows keep all ranks busy.
            total = computed(part) - prefix if prefix else sum(example.cost for example in part)
            budget = min(budget, prefix + math.ceil(total / ranks))
        for batch in cut_sharing(part, budget) if prefix else cut(part, budget):
            batches.append(batch)
            sizes.append(computed(batch) if prefix else padded_size(batch))

    index_of = {id(example): index for index, example in enumerate(examples)}
    mine = deal(batches, sizes, ranks)[accelerator.process_index]
    return [[index_of[id(example)] for example in batch] for batch in mine]
