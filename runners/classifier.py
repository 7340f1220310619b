"""A model that gives logits over classes, for a row or for each of its tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from console import say
from modeling.probes import ignores_padding, probing, row_by_row
from runners.base import Runner


class ClassifierRunner(Runner):
    def __init__(self, model: Any, probe: dict[str, Tensor], probe_batch: Callable[[int], dict[str, Tensor]]) -> None:
        """`probe_batch` makes a padded batch from a seed."""
        super().__init__(model)
        self.probe, self.probe_batch = probe, probe_batch
        self.runs_alone = False

    def check(self) -> None:
        with probing(self.model, self.probe):
            self.runs_alone = not ignores_padding(self.model, self.probe_batch)
        if self.runs_alone:
            name = type(self.model).__name__
            say(f"Note: in {name}, padding would change a row's result, so rows run one at a time.")

    def logits(self, inputs: dict[str, Tensor]) -> Tensor:
        def run(rows: dict[str, Tensor]) -> Tensor:
            return self.model(**rows).logits.float()

        return row_by_row(run, inputs) if self.runs_alone else run(inputs)
