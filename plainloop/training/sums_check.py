"""Before step 1: a batch's objective must be a sum over its rows, or the run would depend on how they are split."""

from dataclasses import replace

import torch
from accelerate import Accelerator
from torch import nn

from plainloop.batch import Example, make_batch
from plainloop.errors import UserError
from plainloop.hardware.modes import without_gradients
from plainloop.hardware.parallel import Parallel
from plainloop.tasks.base import Task
from plainloop.training.sums import StepSums


def check_is_a_sum(
    accelerator: Accelerator, task: Task, objective: nn.Module, parallel: Parallel, example: Example
) -> None:
    """Two copies of a row must give twice what one does."""
    with parallel.gathered(parallel.model), without_gradients(accelerator, parallel.model):
        redrawn = replace(example, seed=(*example.seed, 1))
        batches = [make_batch(task.collate, examples) for examples in ([example], [redrawn], [example, example])]
        sums = StepSums()
        totals = [objective(batch.to(accelerator.device), sums) for batch in batches]
    one, again, two, loss, _, loss_of_two = torch.stack([total.float() for total in totals + sums.losses]).tolist()

    is_a_mean = abs(one) > 1e-3 and max(abs(again - one), abs(two - one)) < 0.1 * abs(one)
    # Where nothing is random or rounded, as the plain loss shows, a mean shows also as a small part of the whole.
    is_exact = accelerator.mixed_precision == "no" and again == one and abs(loss_of_two - 2 * loss) <= 1e-5 * abs(loss)
    has_other_terms = is_exact and abs(two - 2 * one) > 1e-3 * (abs(one) + example.targets)
    if is_a_mean or has_other_terms:
        raise UserError(
            f"The objective is no sum over the batch: two copies of a row give {two:.6g}, where {2 * one:.6g} is due. "
            "The loop divides by the whole step's targets, so a mean would be divided twice. Sum each term over its "
            "rows or tokens, and multiply a penalty on weights by the batch's targets. To compare rows with each "
            "other, define `step_loss`: see docs/extending.md."
        )
