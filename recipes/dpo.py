"""Direct preference optimization on `prompt`, `chosen` and `rejected`: the sigmoid loss, averaged over pairs."""

from dataclasses import dataclass

import torch.nn.functional as F
from transformers import PreTrainedModel

from metrics import Record, without_text
from plainloop.batch import Batch, Example
from plainloop.config import Config, limited
from plainloop.data.fields import Fields
from plainloop.data.pairs import PAIR_ROLES, read_pair
from plainloop.errors import UserError
from plainloop.models.second import check_second_model
from plainloop.scores import Scores
from plainloop.tasks.causal_lm import CausalLM


class Preference(CausalLM):
    roles = PAIR_ROLES
    produces = ("text",)  # Metrics on text compare with the chosen answer. Those on tokens do not fit a pair.
    usual_metrics = ("recipes.dpo.preference_accuracy", "recipes.dpo.margin")

    @dataclass
    class Options:
        beta: float = limited(0.1, above=0)  # The higher, the nearer the model stays to the reference.
        reference: str | None = None  # A hub name or a folder. null: the model as its training began.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.train.label_smoothing:
            raise UserError("DPO has no use for train.label_smoothing. Set it to 0.")
        if self.options.reference:
            check_second_model(self.options.reference, self.tokenizer, self.max_length)

    def encode(self, fields: Fields) -> list[Example]:
        answers = [self.encode_chat(messages, fields) for messages in read_pair(fields, self.chat.has_template)]
        if any(len(pieces) != 1 for pieces in answers):
            raise UserError("'chosen' and 'rejected' must each be one answer of the assistant.")
        [chosen], [rejected] = answers
        pair = self.together([chosen, rejected])
        became_equal = pair.too_long and chosen.inputs == rejected.inputs
        pair.targets = int(chosen.targets > 0 and rejected.targets > 0 and not became_equal)  # One term of the loss.
        return [pair]

    def prepare(self, model: PreTrainedModel) -> None:
        super().prepare(model)
        self.turn_off_dropout(model)  # It would be noise in the comparison with the reference.
        self.reference = self.load_reference(self.options.reference, beside=model)

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        reference, scores = super().score(self.reference, batch), super().score(model, batch)
        log_ratios = scores.sum_by_sequence(scores.log_probs - reference.log_probs)
        chosen, rejected = (self.options.beta * log_ratios).view(-1, 2).T
        margin = chosen - rejected
        scores.loss = -F.logsigmoid(margin)
        wins = (1 + margin.round(decimals=5).sign()) / 2
        scores.values = {"margin": margin, "preference_accuracy": wins}
        return scores


@without_text
def preference_accuracy(record: Record) -> float:
    """Whether the chosen answer has gained more than the rejected one. A tie, as before any training, counts a half."""
    return record.values["preference_accuracy"]


@without_text
def margin(record: Record) -> float:
    return record.values["margin"]
