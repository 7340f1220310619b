"""What every runner has. A task makes one for each model that it is given: see `Task.runner_for`."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from plainloop.config import Generate
from plainloop.models.load import Tokenizer
from plainloop.runners.compiler import Compiler


@dataclass(frozen=True)
class RunnerOptions:
    """What a language model's runner needs to know of its task."""

    tokenizer: Tokenizer
    pad_id: int
    max_length: int
    position_limit: int
    probe: dict[str, Tensor]  # Model inputs of a few tokens.
    trains: bool
    label_smoothing: float
    generate: Generate
    seed: int


class Runner:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)  # So that a model which is evaluated once does not stay in memory.
        self.batches_up_to: float = math.inf  # In a wider batch, rows would affect each other, and run one at a time.
        self.compiler = Compiler()

    @property
    def shares_prefixes(self) -> bool:
        """Whether a prefix that the rows of a batch share is computed once."""
        return False

    @property
    def model(self) -> Any:
        return self._model()

    def check(self) -> None:
        """Choose the fast paths, once. The model is in evaluation mode, and no gradients are made."""

    def choose_compiling(self, setting: bool | str, token_passes: int) -> None:
        """`setting` is train.compile. Only a packed model is known to compile whole, so here `auto` means no."""
        if setting is True:
            self.compiler.start()
