"""Distillation: train on the forward KL from a teacher's distribution, averaged over target tokens."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from metrics import Metric, Record
from plainloop.batch import Batch
from plainloop.config import Config, limited
from plainloop.evaluation.metric import Counts, ratio
from plainloop.models.second import check_second_model
from plainloop.scores import Scores
from plainloop.tasks.causal_lm import CausalLM


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    width = min(student.shape[1], teacher.shape[1])  # One may have more tokens, or unused rows.
    student, teacher = student[:, :width].log_softmax(-1), teacher[:, :width].log_softmax(-1)
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)


class Distill(CausalLM):
    usual_metrics = ("recipes.distill.kl", "token_accuracy")

    @dataclass
    class Options:
        teacher: str  # A hub name or a folder, with the student's vocabulary.
        cross_entropy: float = limited(0.0, at_least=0, at_most=1)  # The share of the loss on the rows' own targets.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        check_second_model(self.options.teacher, self.tokenizer, self.max_length)

    def prepare(self, model: PreTrainedModel) -> None:
        super().prepare(model)
        self.teacher = self.load_frozen(self.options.teacher, beside=model)

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        scores, teacher = super().score(model, batch), super().score(self.teacher, batch)
        kl, share = scores.sum_by_example(scores.map_logits(forward_kl, teacher)), self.options.cross_entropy
        scores.values |= {"kl": kl, "cross_entropy": scores.loss}
        scores.loss = (1 - share) * kl + share * scores.loss if share else kl
        return scores


def _count_kl(record: Record) -> Counts | None:
    return {"sum": record.values["kl"], "n": record.tokens} if record.tokens else None


kl = Metric(_count_kl, ratio, higher_is_better=False, reads_text=False)
