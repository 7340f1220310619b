"""Running out of memory: tell it from other errors, and survive it by halving a batch."""

import gc
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from plainloop.batch import Batch, Collate, Example, make_batch
from plainloop.data.batching import padded_size
from plainloop.errors import UserError

T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def _release() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def too_big(example: Example, remedies: str) -> UserError:
    return UserError(f"{example.where}: this row alone ({example.cost} tokens) does not fit in memory. {remedies}")


def out_of_memory_in_step(step: int, budget: int) -> UserError:
    return UserError(
        f"Out of memory in training step {step}. Lower train.max_batch_tokens (now {budget}) and run the same "
        "command again: the run resumes from its last checkpoint."
    )


class Halving:
    """Runs a function of a batch. Out of memory, it tries each half, and splits later batches of that size at once."""

    def __init__(self, collate: Collate, device: torch.device, remedy: str) -> None:
        self.collate, self.device, self.remedy = collate, device, remedy
        self.most_tokens = math.inf

    def run(
        self, function: Callable[[Batch], list[T]], batch: Batch, is_sound: Callable[[T], bool] | None = None
    ) -> list[T]:
        """`function` gives a result for each example. A batch with a result that is not sound is halved too."""
        examples = batch.examples
        is_one_row = len(examples) == 1
        if is_one_row or padded_size(examples) <= self.most_tokens:
            try:
                results = function(batch.to(self.device))
                if is_one_row or is_sound is None or all(map(is_sound, results)):
                    return results
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if is_one_row:
                    raise too_big(examples[0], self.remedy) from None
                self.most_tokens = padded_size(examples) // 2
            _release()
        middle = len(examples) // 2
        first = self.run(function, make_batch(self.collate, examples[:middle]), is_sound)
        return first + self.run(function, make_batch(self.collate, examples[middle:]), is_sound)
