"""What every runner has. A task makes one for each model that it is given: see `Task.runner_for`."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from config import Generate, Train


@dataclass
class RunnerOptions:
    """What a runner needs to know of its task."""

    tokenizer: Any
    pad_id: int
    max_length: int
    position_limit: int
    probe: dict[str, Tensor]  # Model inputs of a few tokens.
    trains: bool
    train: Train
    generate: Generate
    seed: int
    reductions: Callable[[], dict[str, Any]]  # Gives the per-token metrics.


class Runner:
    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # So that a model which is evaluated once does not stay in memory.
        self.batches_up_to: float = math.inf  # In a wider batch, rows would affect each other, and run one at a time.
        self.is_evaluated = False  # If not, as for a teacher, no work is spent on metrics or on keys to generate from.

    @property
    def model(self) -> Any:
        return self._model()

    def check(self) -> None:
        """Find out what the model allows. It is in evaluation mode, and no gradients are made."""
