"""Explain a step that failed: it ran out of memory, or some of its rows made the loss or the gradient not finite."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn

from plainloop.batch import make_batch
from plainloop.data.batching import Budget
from plainloop.errors import NOT_FINITE, UserError
from plainloop.hardware.memory import is_out_of_memory, out_of_memory_in_step
from plainloop.hardware.parallel import Parallel
from plainloop.tasks.base import Task
from plainloop.training.steps import Step


class NotFinite(Exception):
    """Its text is `loss` or `gradient`."""


def check_finite(accelerator: Accelerator, loss: float, grad_norm: float) -> None:
    if not math.isfinite(loss):
        raise NotFinite("loss")
    may_overflow = accelerator.scaler is not None  # Under fp16, the scaler skips that update and lowers its scale.
    if not (math.isfinite(grad_norm) or may_overflow):
        raise NotFinite("gradient")


@contextmanager
def explaining_failures(
    accelerator: Accelerator, task: Task, objective: nn.Module, parallel: Parallel, step: Step, budget: Budget
) -> Iterator[None]:
    """`objective` is the plain one, without DDP's wrapper."""
    try:
        yield
    except NotFinite as error:
        rows = _rows_at_fault(accelerator, task, objective, parallel, step)
        raise UserError(
            f"The {error} is not finite at step {step.number}. The update was not made, and the checkpoints are "
            f"intact.\nRows: {'; '.join(rows[:20])}\n{NOT_FINITE}"
        ) from None
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory_in_step(step.number, budget.tokens) from None
        raise


def _rows_at_fault(
    accelerator: Accelerator, task: Task, objective: nn.Module, parallel: Parallel, step: Step
) -> list[str]:
    """Those that fail alone, as NaN spreads within a batch; or else all rows of the step."""
    mine = []
    with parallel.gathered(parallel.model), torch.no_grad(), accelerator.autocast():
        for batch in step.batches:
            for example in batch.examples:
                total = objective(make_batch(task.collate, [example]).to(accelerator.device))
                mine.append((example.where, not math.isfinite(total.item())))
    rows = dict(gather_object(mine))
    return sorted(where for where, fails in rows.items() if fails) or sorted(rows)
