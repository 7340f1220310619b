"""Let rare classes count more: in training, each row's loss is multiplied by the weight of its class."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from plainloop.batch import Batch
from plainloop.config import limited
from plainloop.data.rows import RowSource
from plainloop.errors import UserError, choices
from plainloop.scores import Scores
from plainloop.tasks.classification import Classification


class ClassWeights(Classification):
    @dataclass
    class Options:
        weights: dict[str, float] = limited({}, at_least=0)  # By class name. Any other class has 1.

    def study(self, sources: list[RowSource]) -> None:
        super().study(sources)
        if self.multi_label:
            raise UserError("Class weights are for one label per row, and these rows have lists.")
        for name in self.options.weights.keys() - set(self.labels):
            raise UserError(f"task_options.weights: '{name}' is not one of the classes {choices(name, self.labels)}")

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        scores = super().score(model, batch)
        if model.training:
            weights = scores.loss.new_tensor([self.options.weights.get(name, 1.0) for name in self.labels])
            scores.loss = scores.loss * weights[batch["targets"].argmax(-1)]  # A row's target is one-hot.
        return scores
