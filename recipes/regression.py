"""A task from scratch, and a metric on the whole set: predict a number from a text, judged by Spearman's rho."""

from typing import Any

import torch
from scipy.stats import spearmanr
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from metrics import Metric
from plainloop.batch import Batch, Example, pad_encodings
from plainloop.data.fields import Fields
from plainloop.scores import Scores
from plainloop.tasks.base import Task


class Regression(Task):
    auto_class = AutoModelForSequenceClassification
    roles = ("text", "text_pair", "score")
    produces = ("labels",)
    usual_metrics = ("recipes.regression.spearman",)
    lora_task = "SEQ_CLS"

    def model_arguments(self) -> dict[str, Any]:
        # A decoder finds the end of a row by the pad token, so the model must know the one we use.
        return {"num_labels": 1, "problem_type": "regression", "pad_token_id": self.pad_id}

    def encode(self, fields: Fields) -> list[Example]:
        texts = [fields.text("text")] + ([fields.text("text_pair")] if fields.get("text_pair") is not None else [])
        too_long = self.excess(len(self.tokenizer(*texts, verbose=False)["input_ids"]))
        inputs = dict(self.tokenizer(*texts, truncation=True, max_length=self.max_length))
        labelled = fields.has_target("score")
        score = fields.number("score") if labelled else None
        length = len(inputs["input_ids"])
        return [Example(inputs | {"score": score or 0.0}, length, int(labelled), score, None, labelled, too_long)]

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        tensors = pad_encodings([example.inputs for example in examples], self.pad_id)
        return tensors | {"scores": torch.tensor([example.inputs["score"] for example in examples])}

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        inputs = {name: tensor for name, tensor in batch.tensors.items() if name != "scores"}
        predicted = model(**inputs).logits[:, 0].float()
        return Scores((predicted - batch["scores"]) ** 2, predictions=predicted.detach())


# Counts that are lists are joined, not added.
spearman = Metric(
    count=lambda record: {"predicted": [record.prediction], "wanted": [record.reference]},
    score=lambda lists: spearmanr(lists["predicted"], lists["wanted"]).statistic,
    needs=("labels",),
)
