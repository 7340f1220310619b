"""Say which rows made a loss or a gradient NaN or infinite."""

import math
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from errors import UserError
from loading.batches import Step
from loading.examples import Example
from loading.workers import make_batch
from metrics.scoreboard import EvalResult
from running.parallel import parallel_of

REMEDY = "Look at these rows, or start again with a lower train.lr (and bf16 or fp32 in place of fp16)."


def training_error(accelerator: Accelerator, objective: Any, step: Step, loss: float) -> UserError:
    """Names the rows that fail alone, as NaN spreads within a batch; or else all rows of the step."""
    objective = accelerator.unwrap_model(objective)

    def fails_alone(example: Example) -> bool:
        with torch.no_grad(), accelerator.autocast():
            total, _ = objective(make_batch(objective.task, [example]).to(accelerator.device))
        return not math.isfinite(total.item())

    with parallel_of(objective.model).gathered():
        rows = dict(gather_object([(e.where, fails_alone(e)) for batch in step.batches for e in batch.examples]))
    named = sorted(where for where, fails in rows.items() if fails or not any(rows.values()))
    return UserError(
        f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step.number}. The update was "
        f"not made, and the checkpoints are intact.\nRows: {'; '.join(named[:20])}\n{REMEDY}"
    )


def check_evaluation(result: EvalResult, step: int) -> None:
    if rows := result.non_finite:
        raise UserError(
            f"The loss on '{result.name}' is not finite at step {step}, at the row indices {rows}.\n{REMEDY}"
        )
