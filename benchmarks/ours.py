"""One measurement of plainloop at its defaults: accelerate launch -m benchmarks.ours WORK FLAGS..."""

import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.measure import hand_back, matmul_rate, measured
from eval_loop import Evaluator
from metrics import BUILT_IN
from plainloop.arguments import parse_arguments
from plainloop.batch import Sample
from plainloop.data.sets import load_sets
from plainloop.hardware.parallel import parallelize
from plainloop.hardware.signals import StopSignal
from plainloop.startup.data import metrics_of_sets
from plainloop.startup.model import load_model, prepare
from plainloop.storage.files import read_json_lines
from plainloop.tasks import load_task
from plainloop.training.memory_trial import fit_train_budget
from plainloop.training.meter import count_products
from plainloop.training.optimizer import make_optimizer
from plainloop.training.step_loss import cache_gradients
from plainloop.training.steps import Step, load_steps, roll_out
from train import Objective, start_processes, train_step


def count_operations(model: Any, head: Any) -> list[int]:
    """A list that collects the forward operations of every linear layer. Attention is not counted."""
    counts: list[int] = []

    def count(layer: Any, states: torch.Tensor) -> None:
        counts.append(2 * states.numel() * layer.out_features)

    def forward(layer: Any, states: torch.Tensor) -> torch.Tensor:
        count(layer, states)
        return type(layer).forward(layer, states)

    def logits(states: torch.Tensor, *weight: Any) -> torch.Tensor:
        count(head.linear, states)
        return type(head).logits(head, states, *weight)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):  # Not with a hook, which would turn an encoder's shortcuts off.
            vars(layer)["forward"] = partial(forward, layer)
    if head and head.linear:
        head.logits = logits
    return counts


def run(work: str, flags: list[str], with_rate: bool = True) -> dict[str, Any]:
    config = parse_arguments(flags).config
    accelerator = start_processes(config)
    task: Any = load_task(config)
    train_set, eval_sets = load_sets(task)
    model, stored_weights = load_model(accelerator, task)
    budgets = prepare(accelerator, task, model)
    parallel = parallelize(accelerator, model, stored_weights, task.config)
    head = getattr(task.runner_for(model), "head", None)
    on_cpu, compiler = accelerator.device.type == "cpu", task.runner_for(model).compiler
    may_count = on_cpu and not compiler.is_on  # Counting would slow a GPU down, and break a graph.
    was_compiled = compiler.is_on
    if train_set:
        objective: nn.Module = Objective(model, task)
        budget = fit_train_budget(accelerator, task, objective, train_set, parallel, budgets.train)
        objective, optimizer = parallel.wrap(objective, make_optimizer(model, config.train))
        unsaved: Any = SimpleNamespace(weights_are_changing=lambda: None)  # In place of checkpoints.

        def steps(count: int | None) -> Iterator[Step]:
            for step in islice(load_steps(accelerator, task, train_set, 0, budget), count):
                if hasattr(task, "rollout"):
                    step = roll_out(accelerator, task, parallel, step, budget)
                if hasattr(task, "step_loss"):
                    step = cache_gradients(accelerator, task, parallel, step)
                yield step

        if compiler.is_on:  # The memory trial does not meet every layout, and compiling is not to be timed.
            for batch in next(steps(1)).batches:
                objective(batch.to(accelerator.device)).backward()
            optimizer.zero_grad()
        counts = count_operations(model, head) if may_count else []
        with measured() as result:
            losses, sampled = [], 0
            for step in steps(config.train.max_steps):
                sampled += sum(len(example.ids) for example in step.examples if isinstance(example, Sample))
                losses.append(
                    train_step(accelerator, objective, optimizer, step, config.train.lr, config, unsaved).loss
                )
        result |= {"losses": [], "sampled": sampled} if sampled else {"losses": losses}
        del objective  # If DDP's wrapper outlived end_training, the exit could hang.
    else:
        metrics = metrics_of_sets(task, eval_sets, BUILT_IN)
        evaluator = Evaluator(accelerator, task, metrics, budgets, parallel, StopSignal(accelerator))
        if compiler.is_on:  # In a run, the trial before step 1 compiles.
            evaluator.evaluate(model, eval_sets["eval"])
        counts = count_operations(model, head) if may_count else []
        with tempfile.TemporaryDirectory() as folder, closing(evaluator):
            with measured() as result:
                scores = evaluator.evaluate(model, eval_sets["eval"], file := Path(folder, "rows.jsonl"))
            lines = [line for line in read_json_lines(file) if "prediction" in line]
        result |= {"losses": [scores.scores["loss"]], "targets": scores.tokens}
        result |= {"texts": [line["prediction"] for line in lines]}
        if work.startswith("choices"):
            result |= {"losses": [v for line in lines for v in line["values"]["log_likelihoods"]], "targets": None}
    dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
    needs_rate = with_rate and (result["seconds"] > 1 or not on_cpu)
    rate = matmul_rate(accelerator.device, dtype) if needs_rate else math.inf
    passes = 3 if train_set else 1  # A backward pass costs two forward ones.
    if train_set and hasattr(task, "step_loss") and len(step.batches) > 1:
        passes = 2  # Both forward passes were counted, and only the second has a backward one.
    operations = sum(counts) * passes
    if not on_cpu and work in ("eval", "train") and head:
        summary = (train_set or eval_sets["eval"]).summary
        per_token, per_target = count_products(model, trains=bool(train_set))
        operations = summary.tokens * per_token + summary.targets * per_target
    if was_compiled and not compiler.is_on:
        raise RuntimeError("The compiled code gave way to the plain code.")
    accelerator.end_training()
    return result | {"matmul_rate": rate, "operations": operations}


def main(work: str, flags: list[str]) -> None:
    hand_back(run(work, flags))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
