"""On-policy distillation: the student writes, and at each of its tokens is trained on the reverse KL to a teacher."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from metrics import Metric, Record
from plainloop.batch import Batch, Example, Sample
from plainloop.config import Config, limited
from plainloop.data.fields import Fields
from plainloop.errors import UserError
from plainloop.evaluation.metric import Counts, ratio
from plainloop.models.second import check_second_model
from plainloop.scores import Scores
from plainloop.tasks.causal_lm import CausalLM
from plainloop.training.rollouts import sample, sample_alone


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    width = min(student.shape[1], teacher.shape[1])  # One may have more tokens, or unused rows.
    student, teacher = student[:, :width].log_softmax(-1), teacher[:, :width].log_softmax(-1)
    return (student.exp() * (student - teacher)).sum(-1)


class OnPolicyDistill(CausalLM):
    produces = ("tokens", "text")
    usual_metrics = ("recipes.on_policy_distill.kl",)

    @dataclass
    class Options:
        teacher: str  # A hub name or a folder, with the student's tokens.
        samples: int = limited(1, at_least=1, at_most=16_384)  # For each prompt.
        max_new_tokens: int | None = limited(None, at_least=1)  # null: eval.generate.max_new_tokens.
        temperature: float = limited(1.0, above=0)  # Of the samples, and of both distributions.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        check_second_model(self.options.teacher, self.tokenizer, self.max_length)
        if self.usual_metrics[0] in self.config.metric_names:
            self.best_metric = "kl"

    def encode(self, fields: Fields) -> list[Example]:
        if examples := [example for example in super().encode(fields) if example.prompt]:
            return examples
        raise UserError("there is no prompt to sample from. Give the row `prompt` or `messages`.")

    def prepare(self, model: PreTrainedModel) -> None:
        super().prepare(model)
        self.teacher = self.load_frozen(self.options.teacher, beside=model)

    def rollout(self, model: PreTrainedModel, examples: list[Example], step: int) -> list[Example]:
        options = self.options
        groups = sample(self, model, examples, options.samples, options.max_new_tokens, options.temperature)
        return [drawn for group in groups for drawn in group]

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        scores = super().score(model, batch)
        if isinstance(batch.examples[0], Sample):
            per_token = scores.map_logits(reverse_kl, super().score(self.teacher, batch))
            scores.loss = scores.values["kl"] = scores.sum_by_example(per_token)
        else:
            scores.values |= self.measure(model, batch.examples)
        return scores

    def measure(self, model: PreTrainedModel, examples: list[Example]) -> dict[str, Any]:
        """In evaluation, the same KL on one sample of each prompt."""
        groups = sample_alone(self, model, examples, 1, self.options.max_new_tokens, self.options.temperature)
        samples: list[Example] = [drawn for [drawn] in groups]
        scores = self.score(model, Batch(samples, self.collate(samples)).to(model.device))
        return {"kl": scores.loss, "sampled": [drawn.targets for drawn in samples]}


def _count_kl(record: Record) -> Counts:
    return {"sum": record.values["kl"], "n": record.values["sampled"]}


kl = Metric(_count_kl, ratio, higher_is_better=False, reads_text=False)
