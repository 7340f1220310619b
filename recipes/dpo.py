"""Direct preference optimization on `prompt`, `chosen` and `rejected`: the sigmoid loss, averaged over pairs."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from errors import UserError
from loading.columns import Fields
from loading.conversations import read_pair
from loading.examples import Batch, Example
from metrics import Record, without_text
from modeling.pretrained import frozen_copy
from tasks.base import Scores
from tasks.causal_lm import CausalLM


class Preference(CausalLM):
    roles = ("prompt", "chosen", "rejected", "system", "tools", "messages", "conversations")
    produces = ("text",)  # Metrics on text compare with the chosen answer. Those on tokens do not fit a pair.
    usual_metrics = ("recipes.dpo.preference_accuracy", "recipes.dpo.margin")

    @dataclass
    class Options:
        beta: float = 0.1  # The higher, the nearer the model stays to the one that it began as.

    def encode(self, fields: Fields) -> list[Example]:
        answers = [self.encode_chat(messages, fields) for messages in read_pair(fields)]
        if any(len(pieces) != 1 for pieces in answers):
            raise UserError("'chosen' and 'rejected' must each be one answer of the assistant.")
        [chosen], [rejected] = answers
        pair = self.together([chosen, rejected])
        pair.targets = int(chosen.targets > 0 and rejected.targets > 0)  # One term of the loss, if neither was cut off.
        return [pair]

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> Any:
        if self.options.beta <= 0 or self.config.train.label_smoothing:
            raise UserError("DPO needs task_options.beta above 0, and has no use for train.label_smoothing.")
        model = super().load_model(frozen_dtype)
        for module in model.modules():  # Dropout would be noise in the comparison with the reference.
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return model

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        self.reference = frozen_copy(model)  # `prepare` runs before any checkpoint is loaded.

    def score(self, model: Any, batch: Batch) -> Scores:
        reference, scores = super().score(self.reference, batch), super().score(model, batch)
        log_ratios = scores.sum_by_sequence(scores.log_probs - reference.log_probs)
        chosen, rejected = (self.options.beta * log_ratios).view(-1, 2).T
        margin = chosen - rejected
        scores.loss = -F.logsigmoid(margin)
        scores.values = {"margin": margin, "preference_accuracy": margin > 0}
        return scores


@without_text
def preference_accuracy(record: Record) -> float:
    """Whether the chosen answer has gained more than the rejected one. Before any training, neither has."""
    return record.values["preference_accuracy"]


@without_text
def margin(record: Record) -> float:
    return record.values["margin"]
