"""Evaluation that counts every row once, in flat memory, with the same result on any number of processes.

Rows come a window at a time. Each rank scores its share, and reduces every batch to a few numbers for each example.
Only those are gathered. Metrics are sums, so a window is forgotten once it is counted.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from tqdm import tqdm
from transformers import PreTrainedModel

from metrics import BUILT_IN
from plainloop.batch import Batch, Example, Reduction
from plainloop.console import advance, progress_bar
from plainloop.data.sets import ExampleSet
from plainloop.data.workers import Workers
from plainloop.errors import UserError
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.map_examples import map_examples
from plainloop.evaluation.plan import EncodedRow, plan_rows, rank_indices, windows
from plainloop.evaluation.records import add_texts, to_records
from plainloop.evaluation.results import EvalResult
from plainloop.evaluation.scoreboard import Scoreboard
from plainloop.evaluation.trial import FewRows
from plainloop.gather import distributed_concat, distributed_concat_with_sizes, failing_together, to_plain
from plainloop.hardware.budgets import Budgets
from plainloop.hardware.memory import Halving
from plainloop.hardware.modes import evaluation_mode
from plainloop.hardware.parallel import Parallel, Replicated
from plainloop.hardware.signals import StopSignal
from plainloop.models.lora import without_lora_wrapper
from plainloop.models.weights import is_sharded
from plainloop.rng import seed_everything
from plainloop.scores import Result
from plainloop.startup.data import metrics_of_sets
from plainloop.startup.model import prepare
from plainloop.storage.files import json_lines
from plainloop.tasks.base import Task

__all__ = ["Evaluator", "distributed_concat", "distributed_concat_with_sizes", "evaluate"]


def evaluate(
    accelerator: Accelerator,
    model: PreTrainedModel,
    task: Task,
    data: ExampleSet,
    predictions: Path | None = None,
    generate: bool = True,
) -> EvalResult:
    """Score one set, from any loop. Every rank must call this, and all get the same result or error.

    `predictions` names a file that gets a line per row. With `generate=False`, metrics on text are skipped.
    """
    model = accelerator.unwrap_model(model)  # DDP's wrapper would wait for ranks that have no batch.
    if is_sharded(model):
        raise UserError("This model is sharded. Evaluate it with the run's own `evaluator.evaluate(model, data)`.")
    metrics = metrics_of_sets(task, {data.name: data}, BUILT_IN)
    budgets = prepare(accelerator, task, model)
    parallel = Replicated(accelerator, model)
    with closing(Evaluator(accelerator, task, metrics, budgets, parallel, StopSignal(accelerator))) as evaluator:
        return evaluator.evaluate(model, data, predictions, generate)


class Evaluator:
    """Holds what all of a run's evaluations share."""

    def __init__(
        self,
        accelerator: Accelerator,
        task: Task,
        metrics: dict[str, SetMetrics],
        budgets: Budgets,
        parallel: Parallel,
        stop: StopSignal,
    ) -> None:
        self.accelerator = accelerator
        self.task = task
        self.metrics = metrics
        self.budgets = budgets
        self.parallel = parallel
        self.stop = stop
        self.workers = Workers(task.collate, accelerator.device, task.config.data.workers)
        self.halving = Halving(
            task.collate, accelerator.device, "Lower model.max_length or eval.generate.max_new_tokens."
        )

    def evaluate(
        self, model: PreTrainedModel, data: ExampleSet | FewRows, predictions: Path | None = None, generate: bool = True
    ) -> EvalResult:
        """The loop. The model is left as it was."""
        accelerator, task, metrics = self.accelerator, self.task, self.metrics[data.name]
        is_main = accelerator.is_main_process
        started = time.perf_counter()
        is_trial = isinstance(data, FewRows)
        scoreboard = Scoreboard(metrics, data.skipped if isinstance(data, FewRows) else ())
        total = None if data.source.streamed else data.summary.examples
        with (
            self.evaluating(model),
            failing_together(accelerator),
            json_lines(predictions if is_main else None) as write,
            progress_bar(f"Evaluating {data.name}", total, "row", leave=False, delay=1) as bar,
        ):
            if hasattr(task, "before_scoring"):
                task.before_scoring(model, data, partial(map_examples, accelerator, partial(self.run_share, model)))

            planned = windows(accelerator, task, plan_rows(data, task, metrics, generate))
            for rows in self.stop.watchdog.each(planned, f"A window of '{data.name}'", (is_trial, generate)):
                results = self.score_rows(model, rows, metrics.reductions, bar)
                if is_main:
                    records = to_records(task, rows, results, with_bytes="bits_per_byte" in metrics.by_key)
                    for line in self.stop.interruptible(scoreboard.add, records):  # The metrics' sums grow here.
                        write(line)
            result = self.stop.interruptible(scoreboard.result) if is_main else None

        [shared] = broadcast_object_list([result])
        return replace(shared, seconds=time.perf_counter() - started, lost=dict(data.summary.lost))

    def score_rows(
        self, model: PreTrainedModel, rows: list[EncodedRow], reductions: dict[str, Reduction], bar: tqdm | None = None
    ) -> list[Result]:
        """A result for each example of a window, in order, on every rank."""
        examples = [example for row in rows for example in row]
        # NaN spreads within a batch, so such a batch is halved until the rows at fault stand alone.
        mine = self.run_share(model, partial(self.reduce, model, reductions), examples, has_finite_loss, bar)
        return gather_results(self.accelerator, mine, len(examples))

    def run_share(
        self,
        model: PreTrainedModel,
        function: Callable[[Batch], list[Any]],
        examples: list[Example],
        is_sound: Callable[[Any], bool] | None = None,
        bar: tqdm | None = None,
    ) -> dict[int, Any]:
        """Run this rank's batches, without talking to the others. Returns each result by its example's index."""
        accelerator = self.accelerator
        mine: dict[int, Any] = {}
        with failing_together(accelerator):
            shares_prefixes = self.task.runner_for(model).shares_prefixes
            plan = rank_indices(accelerator, examples, self.task.config.eval, self.budgets, shares_prefixes)
            batches = self.workers.batches([examples[index] for index in indices] for indices in plan)
            for indices, batch in zip(plan, batches, strict=True):
                results = self.stop.interruptible(self.halving.run, function, batch, is_sound)
                mine.update(zip(indices, results, strict=True))
                advance(bar, len(indices) * accelerator.num_processes)
        return mine

    def reduce(self, model: PreTrainedModel, reductions: dict[str, Reduction], batch: Batch) -> list[Result]:
        """Score a batch, and keep only a few numbers for each example, and its text. Logits never leave the device."""
        batch = replace(batch, measured=without_lora_wrapper(model), reductions=reductions)
        scores = self.task.score(model, batch)
        scores.check(len(batch.examples), training=False)
        results = scores.by_example()
        if batch.examples[0].new_tokens:
            add_texts(self.task, model, batch, scores, results)
        return results

    @contextmanager
    def evaluating(self, model: PreTrainedModel) -> Iterator[None]:
        """Each rank may run any number of batches, be the model sharded or not."""
        config = self.task.config
        with self.parallel.gathered(model), evaluation_mode(self.accelerator, model):
            self.task.runner_for(model)  # A model that is new to the task is checked now.
            seed_everything(config.seed, 0, self.accelerator.process_index)  # Every evaluation draws alike.
            yield

    def close(self) -> None:
        self.workers.close()


def gather_results(accelerator: Accelerator, mine: dict[int, Result], expected: int) -> list[Result]:
    """Every rank's results, by index. They differ in size, so they travel as bytes, beside a tensor of their sizes."""
    texts = [json.dumps(result, default=to_plain).encode() for result in mine.values()]
    values = torch.from_numpy(np.frombuffer(bytearray().join(texts), np.uint8))
    sizes = torch.tensor([len(text) for text in texts], dtype=torch.long)
    indices = torch.tensor(list(mine), dtype=torch.long)

    # Both pad to the longest rank's length, call accelerator.gather_for_metrics, and trim the padding again.
    all_values, all_sizes = distributed_concat_with_sizes(accelerator, values, sizes)
    all_indices = distributed_concat(accelerator, indices).tolist()
    if sorted(all_indices) != list(range(expected)):
        raise RuntimeError("Not every row came back exactly once. Do all ranks read the same rows in the same order?")

    pieces = np.split(all_values.cpu().numpy(), all_sizes.cumsum(0).tolist()[:-1])
    by_index = dict(zip(all_indices, pieces, strict=True))
    return [json.loads(by_index[index].tobytes()) for index in range(expected)]


def has_finite_loss(result: Result) -> bool:
    return math.isfinite(result["loss"])
