"""Evaluation that counts every row once, in flat memory, with the same result on any number of processes.

`task.score` reduces each batch to a small record per row, gather.py brings the records together in order, and the
metrics sum them. A name imported as `x as x` is not used here, but may be imported from here.
"""

import time
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from console import progress_bar, say
from gather import distributed_concat as distributed_concat
from gather import distributed_concat_with_sizes as distributed_concat_with_sizes
from gather import failing_together, reduce_rows
from gather import gather_in_order as gather_in_order
from loading.batches import load_batches
from loading.examples import Batch
from loading.sets import ExampleSet
from loading.workers import Workers
from metrics.results import EvalResult
from metrics.scoreboard import Scoreboard, ScoreError
from running.memory import FitsInMemory
from running.modes import evaluating
from running.stopping import unless_stopped
from running.windows import FewRows, my_places, plan_rows, to_record
from running.windows import my_batches as my_batches
from saving.files import json_lines
from tasks.base import Task

WINDOW_ROWS = 2048


class BatchScorer(FitsInMemory):
    def reduce(self, batch: Batch) -> list[dict[str, Any]]:
        """All that leaves the device: a few numbers for each example, and its text."""
        scores = self.task.score(self.model, batch)
        scores.check(len(batch.examples), training=False)
        results = scores.by_example()
        if batch.examples[0].new_tokens:
            draws = []
            for number in range(self.task.config.eval.generate.samples):  # Each starts from the same `scores`.
                numbered = replace(batch, examples=[replace(example, sample=number) for example in batch.examples])
                draws.append(self.task.generate(self.model, numbered, scores))
            for result, first, *more in zip(results, *draws, strict=True):
                result |= {"prediction": first.text, "cut_off": first.cut_off, "thought": first.thought}
                result |= {"samples": [drawn.text for drawn in (first, *more)]} if more else {}
        return results


def evaluate(
    accelerator: Accelerator,
    model: Any,
    task: Task,
    data: ExampleSet | FewRows,
    predictions: Path | None = None,
    generate: bool = True,
    workers: Workers | None = None,
) -> EvalResult:
    """Score one set. Every rank must call this, and all get the same result or error. The model is left as it was.

    `predictions` names a file that gets a line per row. With `generate=False`, metrics on text are skipped.
    Several evaluations can share `workers`; otherwise each starts its own.
    """
    started, is_main = time.perf_counter(), accelerator.is_main_process
    model = accelerator.unwrap_model(model)  # DDP's wrapper would wait for ranks that have no batch.
    scorer, result = BatchScorer(model, task, accelerator.device), None
    # Text is generated only where a metric reads it. `readers` are a user's metrics that have been seen to do so.
    readers = task.text_readers.setdefault(data.name, set())
    scoreboard = Scoreboard(task.config, data.name, readers)  # Counts on the main process, and may find more readers.
    as_planned = Scoreboard(task.config, data.name, readers)  # Stays alike on all ranks, so they plan alike.
    total = None if data.source.streamed else data.summary.examples
    with (
        evaluating(accelerator, model, task),
        nullcontext(workers) if workers else closing(Workers(task, accelerator.device)) as loader,
        failing_together(accelerator),
        json_lines(predictions if is_main else None) as write,
        progress_bar(f"Evaluating {data.name}", total, "row", leave=False, delay=1) as bar,
    ):

        def reduce(batch: Batch) -> list[dict[str, Any]]:
            bar.update(len(batch.examples) * accelerator.num_processes)
            return scorer(batch)

        scored = reduce_rows(
            accelerator,
            chain.from_iterable(plan_rows(data, task, as_planned, generate)),
            reduce,
            cost=lambda example: example.cost,
            window=min(WINDOW_ROWS, task.rows_at_once * accelerator.num_processes),
            plan=partial(my_places, accelerator, task),
            load=partial(load_batches, accelerator, task, workers=loader),
        )
        for _, pieces in groupby(scored, key=lambda pair: pair[0].index):  # A long text is several examples.
            examples, results = map(list, zip(*pieces, strict=True))
            if is_main:
                write(unless_stopped(scoreboard.add, to_record(examples, results, task), examples[-1].where))
        if is_main and scoreboard.readers == readers:
            result = unless_stopped(scoreboard.result)

    result, task.text_readers[data.name] = broadcast_object_list([result, scoreboard.readers])
    if result is None:  # A metric reached for a text that was not generated. From now on it gets one.
        return evaluate(accelerator, model, task, data, predictions, generate, workers)
    return replace(result, seconds=time.perf_counter() - started, lost=dict(data.summary.lost))


def try_metrics(
    accelerator: Accelerator, model: Any, task: Task, data: ExampleSet, workers: Workers | None = None
) -> None:
    """Run every metric on a few rows, so that a mistake in one shows before step 1."""
    scoreboard = Scoreboard(task.config, data.name)
    if task.config.eval.on_start and not scoreboard.users_own:
        return
    few = FewRows(data, scoreboard)
    try:
        evaluate(accelerator, model, task, few, workers=workers)
    except ScoreError:  # AUROC, say, may just need more rows. The whole set decides.
        evaluate(accelerator, model, task, data, workers=workers)
    if (readers := task.text_readers[data.name]) and not (data.summary.prompts or data.source.streamed):
        say(f"Note: {', '.join(sorted(readers))} reads record.prediction, which the rows of '{data.name}' never get.")
