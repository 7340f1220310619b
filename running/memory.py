"""Running out of memory: explain it in training, and survive it in evaluation."""

import gc
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from config import Config
from errors import UserError
from loading.batches import padded_size
from loading.examples import Batch, Example
from loading.workers import make_batch
from running.budgets import Budgets, fixed_budgets
from running.stopping import unless_stopped
from tasks.base import Task


def is_out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def _release() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def too_big(example: Example, remedies: str) -> UserError:
    return UserError(f"{example.where}: this row alone ({example.cost} tokens) does not fit in memory. {remedies}")


@contextmanager
def explain_out_of_memory(step: int, budget: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory in training step {step}. Lower train.max_batch_tokens (now {budget}) and run the same "
            "command again: the run resumes from its last checkpoint."
        ) from None


def eval_budget(config: Config, device: torch.device, generating: bool, budgets: Budgets | None = None) -> int:
    budgets = budgets or fixed_budgets(device)
    return config.eval.max_batch_tokens or (budgets.generate if generating else budgets.score)


class FitsInMemory(ABC):
    """Calls `reduce` on a batch. Out of memory, it lowers this rank's budget and tries again, on halves."""

    def __init__(self, model: Any, task: Task, device: torch.device) -> None:
        self.model, self.task, self.device = model, task, device
        self.budget = float("inf")

    def __call__(self, batch: Batch) -> list[dict[str, Any]]:
        examples = batch.examples
        is_one_row = len(examples) == 1
        if is_one_row or padded_size(examples) <= self.budget:
            try:
                results = unless_stopped(self.reduce, batch.to(self.device))
                # NaN spreads within a batch, so such a batch is split too, until the rows at fault stand alone.
                if is_one_row or all(math.isfinite(result["loss"]) for result in results):
                    return results
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if is_one_row:
                    raise too_big(examples[0], "Lower model.max_length or eval.generate.max_new_tokens.") from None
                self.budget = padded_size(examples) // 2
            _release()
        middle = len(examples) // 2
        return self(make_batch(self.task, examples[:middle])) + self(make_batch(self.task, examples[middle:]))

    @abstractmethod
    def reduce(self, batch: Batch) -> list[dict[str, Any]]:
        """A small result for each example."""
