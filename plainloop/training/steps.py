"""A training step's examples, dealt to the ranks and cut into micro-batches."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object

from plainloop.batch import Batch, Example, make_batch
from plainloop.data.batching import Budget, micro_batches
from plainloop.data.order import spare_examples, step_examples
from plainloop.data.sets import ExampleSet
from plainloop.data.workers import Workers
from plainloop.errors import UserError
from plainloop.gather import deal
from plainloop.hardware.modes import evaluation_mode
from plainloop.hardware.parallel import Parallel
from plainloop.hashes import digest
from plainloop.rng import seed_everything
from plainloop.tasks.base import Task


@dataclass(frozen=True)
class Step:
    """This rank's share of a training step."""

    number: int  # From 1.
    batches: list[Batch] = field(default_factory=list)
    targets: int = 0  # Over all ranks.
    tokens: int = 0  # Over all ranks.
    weight: float = 0.0  # 1; or 0 if this rank got no example, and runs a borrowed one to join the gradient sync.
    examples: list[Example] = field(default_factory=list)  # Of all ranks. Kept only for `rollout` and `step_loss`.
    fillers: int = 0  # The last so many batches only keep a sharded model's ranks in step.


def load_steps(
    accelerator: Accelerator, task: Task, data: ExampleSet, start: int, budget: Budget
) -> Generator[Step, None, None]:
    """Each step after `start`, collated ahead. For a task with a rollout, a step has only its examples."""
    steps = enumerate(step_examples(task.config, data, start), start + 1)
    if hasattr(task, "rollout"):
        for number, examples in steps:
            spares = spare_examples(task.config, data, number, examples, getattr(task, "spare_rows", 0))
            yield Step(number, examples=examples + spares)
        return
    planned = (plan_step(accelerator, task, examples, number, budget) for number, examples in steps)
    with closing(Workers(task.collate, accelerator.device, task.config.data.workers)) as workers:
        for step, batches in workers.run(planned):
            yield with_batches(step, batches)


def plan_step(
    accelerator: Accelerator, task: Task, examples: list[Example], number: int, budget: Budget
) -> tuple[Step, list[list[Example]]]:
    """A step with no batches yet, and the examples of each of this rank's micro-batches."""
    rolls_out = hasattr(task, "rollout")
    step = Step(
        number,
        targets=sum(example.targets for example in examples),
        tokens=sum(example.cost for example in examples),
        examples=examples if rolls_out or hasattr(task, "step_loss") else [],
    )
    computed = [example for example in examples if not example.is_skipped]
    if not computed:
        return step, []
    costs = [example.cost for example in computed]
    share_out = _deal_in_order if rolls_out else deal
    shares = share_out(computed, costs, accelerator.num_processes)
    my_share = shares[accelerator.process_index]
    cheapest = [computed[costs.index(min(costs))]]
    mine = micro_batches(my_share or cheapest, budget)
    fillers = 0
    if task.config.gathers:  # Every rank takes part in every micro-batch.
        fillers = max(len(micro_batches(share, budget)) for share in shares if share) - len(mine)
    return replace(step, weight=1.0 if my_share else 0.0, fillers=fillers), mine + [cheapest] * fillers


def _deal_in_order(examples: list[Example], costs: list[int], ranks: int) -> list[list[Example]]:
    """Neighbours stay together, as the samples of a prompt share it as their prefix."""
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    total = sum(costs) + 1
    for example, cost, end in zip(examples, costs, accumulate(costs), strict=True):
        shares[int((end - cost / 2) / total * ranks)].append(example)
    return shares


def with_batches(step: Step, batches: list[Batch]) -> Step:
    real = len(batches) - step.fillers
    fillers = [replace(batch, is_filler=True) for batch in batches[real:]]
    return replace(step, batches=batches[:real] + fillers)


def roll_out(accelerator: Accelerator, task: Task, parallel: Parallel, step: Step, budget: Budget) -> Step:
    """The step again, with the examples that the task makes of its own. Targets are counted, and batches cut, anew."""
    examples = call_rollout(accelerator, task, parallel, step.examples, step.number)
    counts = digest([[example.length, example.targets, example.is_skipped] for example in examples])
    if len(set(gather_object([counts]))) > 1:
        raise UserError("`rollout` must return the same examples on every rank, and did not.")
    if not all(example.is_skipped for example in examples) and not any(example.targets for example in examples):
        raise UserError(f"The examples that `rollout` gave for step {step.number} have no targets.")
    step, planned = plan_step(accelerator, task, examples, step.number, budget)
    return with_batches(step, [make_batch(task.collate, batch) for batch in planned])


def call_rollout(
    accelerator: Accelerator, task: Any, parallel: Parallel, examples: list[Example], step: int
) -> list[Example]:
    """The model is in evaluation mode. The global generators are alike on all ranks, and new at each step."""
    with parallel.gathered(parallel.model), evaluation_mode(accelerator, parallel.model):
        seed_everything(task.config.seed, step, 0, 1)
        return [replace(example, in_training=True) for example in task.rollout(parallel.model, examples, step)]
