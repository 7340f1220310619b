"""Before step 1: try the costliest micro-batches, to find a token budget that fits."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from plainloop.batch import Batch, Example, make_batch
from plainloop.console import say
from plainloop.data.batching import Budget, micro_batches, padded_size
from plainloop.data.order import step_examples
from plainloop.data.prefixes import shared_prefix, widened
from plainloop.data.sets import ExampleSet
from plainloop.errors import UserError, first_few
from plainloop.hardware.memory import is_out_of_memory, out_of_memory_in_step, too_big
from plainloop.hardware.parallel import Parallel
from plainloop.hardware.sharding import Sharded
from plainloop.models.lora import without_lora_wrapper
from plainloop.tasks.base import Task
from plainloop.training.optimizer import note_untrained
from plainloop.training.steps import call_rollout
from plainloop.training.sums_check import check_is_a_sum


def fit_train_budget(
    accelerator: Accelerator, task: Task, objective: nn.Module, data: ExampleSet, parallel: Parallel, default: int
) -> Budget:
    """All ranks get the lowest budget that any found. The task's state is left as it was."""
    config, runner = task.config, task.runner_for(parallel.model)
    _enter_training_mode(parallel.model)
    rows_a_rank = math.ceil(config.train.batch_size / accelerator.num_processes)
    longest = [replace(example, in_training=True) for example in data.longest(rows_a_rank)]
    first_steps = [examples[:rows_a_rank] for examples in islice(step_examples(config, data, 0), 8)]

    with _keeping_state(task), _keeping_buffers(parallel.model):
        if hasattr(task, "rollout"):
            longest = _try_rollout(accelerator, task, parallel, longest)
            first_steps = [_try_rollout(accelerator, task, parallel, first_steps[0])]
        prefix = shared_prefix(first_steps[0]) if runner.shares_prefixes else 0
        wanted = Budget(config.train.max_batch_tokens or widened(default, prefix), runner.shares_prefixes)
        if isinstance(parallel, Sharded):
            # A model that takes its rows one at a time must get them so, or ranks would call it unequally often.
            budget = replace(wanted, tokens=int(min(wanted.tokens, runner.batches_up_to or 1)))
            _try_in_lockstep(accelerator, task, parallel.around(objective), longest, budget)
        else:
            budget = _halve_until_it_fits(accelerator, task, objective, [longest, *first_steps], wanted)
        if not hasattr(task, "step_loss"):
            cheapest = min(first_steps[0], key=lambda example: example.cost)
            if 2 * cheapest.cost <= max(budget.tokens, default):  # Otherwise no micro-batch may hold two.
                check_is_a_sum(accelerator, task, objective, parallel, cheapest)
    return budget


@contextmanager
def _keeping_state(task: Any) -> Iterator[None]:
    state = copy.deepcopy(task.state_dict()) if hasattr(task, "state_dict") else None
    if state is not None and not hasattr(task, "load_state_dict"):
        raise UserError(f"{type(task).__name__} has a state to restore, so it must define load_state_dict.")
    yield
    if state is not None:
        task.load_state_dict(state)


@contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """A batch norm learns from every batch that it sees."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    kept = {buffer: buffer.clone() for module in norms for buffer in module.buffers()}
    yield
    for buffer, value in kept.items():
        buffer.copy_(value)


def _try_rollout(accelerator: Accelerator, task: Task, parallel: Parallel, examples: list[Example]) -> list[Example]:
    """The memory trial is its step 0."""
    seed = task.config.seed
    examples = [replace(example, seed=(seed, 0, index), is_trial=True) for index, example in enumerate(examples)]
    made = [example for example in call_rollout(accelerator, task, parallel, examples, 0) if example.targets]
    if not made:
        raise UserError("`rollout` gave no example with targets in the memory trial, which is its step 0.")
    return made


def _halve_until_it_fits(
    accelerator: Accelerator, task: Task, objective: nn.Module, steps: list[list[Example]], wanted: Budget
) -> Budget:
    budget = wanted
    while True:
        batches = [batch for examples in steps for batch in micro_batches(examples, budget)]
        longest = batches[0]
        fullest = max(batches, key=lambda batch: sum(example.cost for example in batch))
        if not _fits(accelerator, objective, make_batch(task.collate, longest), check_gradients=True):
            failed = longest
        elif fullest is not longest and not _fits(accelerator, objective, make_batch(task.collate, fullest)):
            failed = fullest
        else:
            break
        if len(failed) == 1:
            raise too_big(failed[0], "Lower model.max_length, or set train.gradient_checkpointing or model.lora.")
        budget = replace(budget, tokens=min(budget.tokens, padded_size(failed)) // 2)

    tokens = int(accelerator.gather(torch.tensor([budget.tokens], device=accelerator.device)).min())
    if tokens < wanted.tokens:
        say(f"Lowered train.max_batch_tokens from {wanted.tokens} to {tokens}, to fit in memory.")
    return replace(wanted, tokens=tokens)


def _fits(accelerator: Accelerator, objective: nn.Module, batch: Batch, check_gradients: bool = False) -> bool:
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    copies = 3 if accelerator.num_processes > 1 else 2  # AdamW's two moments, and DDP's buckets.
    try:
        reserved = [torch.empty_like(parameter) for parameter in trained * copies]
        for parameter in trained:  # Later micro-batches run beside the gradients of earlier ones.
            parameter.grad = torch.zeros_like(parameter)
        with accelerator.autocast():
            total = objective(batch.to(accelerator.device))
        if check_gradients:
            note_untrained(objective, total)
        total.backward()
        del reserved
        return True
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        objective.zero_grad()


def _try_in_lockstep(
    accelerator: Accelerator, task: Task, objective: Sharded, longest: list[Example], budget: Budget
) -> None:
    """One trial, the same on every rank. A rank that ran out of memory could not try again without the others."""
    batch = make_batch(task.collate, micro_batches(longest, budget)[0])
    try:
        total = objective(batch.to(accelerator.device))
        note_untrained(objective, total)
        total.backward()
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory_in_step(0, budget.tokens) from None
        raise
    objective.zero_grad()


def _enter_training_mode(model: nn.Module) -> None:
    """The model's own flag tells `score` that this is training. Its parts keep the modes that the task gave them."""
    model.training = without_lora_wrapper(model).training = True
    resting = {name for name, module in model.named_modules() if not module.training}
    if outermost := sorted(name for name in resting if name.rpartition(".")[0] not in resting):
        say(f"These parts stay in evaluation mode, with no dropout: {first_few(outermost, 5)}.")
