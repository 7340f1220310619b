"""Let some rows count more than others: each row's loss is multiplied by its `weight` column."""

from transformers import PreTrainedModel

from plainloop.batch import Batch, Example
from plainloop.data.fields import Fields
from plainloop.errors import UserError
from plainloop.scores import Scores
from plainloop.tasks.causal_lm import CausalLM


class RowWeights(CausalLM):
    roles = (*CausalLM.roles, "weight")

    def encode(self, fields: Fields) -> list[Example]:
        examples, weight = super().encode(fields), fields.number("weight") if fields.training else 1
        if weight < 0:
            raise UserError("'weight' must be 0 or more.")  # The file and the line are added for you.
        for example in examples:
            example.inputs["weight"] = weight
        return examples

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        scores = super().score(model, batch)
        scores.loss = scores.loss * scores.loss.new_tensor([example.inputs["weight"] for example in batch.examples])
        return scores
