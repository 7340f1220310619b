"""A reranker: one logit for a query and a passage together, trained to tell the right passages from the wrong."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from metrics.ranks import rank_values
from plainloop.batch import Batch, Example, pad_encodings
from plainloop.config import Config
from plainloop.data.fields import Fields
from plainloop.data.passages import PASSAGE_ROLES, Judgements, read_candidates, read_query
from plainloop.data.rows import RowSource
from plainloop.errors import UserError
from plainloop.models.cross_encoders import CrossEncoderSettings
from plainloop.runners.classifier import ClassifierRunner
from plainloop.scores import Result, Scores
from plainloop.tasks.base import Task

NO_NEGATIVES = "A reranker needs wrong passages too: `negatives`, or rows with the `label` 0. See docs/recipes.md."


class Reranker(Task):
    auto_class = AutoModelForSequenceClassification
    roles = PASSAGE_ROLES
    usual_metrics = ("metrics.ranks.ndcg_at_10", "metrics.ranks.mrr_at_10")
    lora_task = "SEQ_CLS"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings = CrossEncoderSettings(self.config, self.model_config, self.tokenizer)
        self.max_length, self.pad_id = self.settings.max_length, self.tokenizer.pad_token_id or 0

    def model_arguments(self) -> dict[str, Any]:
        # A decoder finds the end of a row by the pad token, so the model must know the one we use.
        return {"num_labels": 1, "pad_token_id": self.pad_id, "ignore_mismatched_sizes": True}

    def study(self, sources: list[RowSource]) -> None:
        self.judgements = Judgements(sources, self.config.data.columns, self.config.trains)
        if self.judgements.lacks_negatives:
            raise UserError(f"{sources[0].label}: {NO_NEGATIVES}")

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.settings.prompt]

    def encode(self, fields: Fields) -> list[Example]:
        if fields.predicts:
            return [self.example(read_query(fields), [], read_candidates(fields), labelled=False)]
        own = self.judgements.read_alone(fields) if fields.training else self.judgements.read(fields)
        if not fields.training and not own.positives:
            return []
        if not fields.training and not own.negatives:
            raise UserError(f"there is nothing to rank. {NO_NEGATIVES}")
        right = dict.fromkeys(own.positives + self.judgements.positives_of(own.key))
        return [self.example(own.query, list(right), own.negatives, labelled=True)]

    def example(self, query: str, right: list[str], wrong: list[str], labelled: bool) -> Example:
        passages = right + wrong
        pairs = [self.settings.tokenize(query, passage) for passage in passages]
        length = len(pairs) * max(len(pair["input_ids"]) for pair in pairs)
        inputs = {"pairs": pairs, "right": len(right), "passages": passages}
        example = Example(inputs, length, len(pairs) * labelled, labelled=labelled)
        example.reference, example.references = next(iter(right), None), right if right[1:] else None
        return example

    def show(self, example: Example) -> str:
        texts = [self.tokenizer.decode(pair["input_ids"]) for pair in example.inputs["pairs"]]
        return "\n".join(f"[[{text}]]" if n < example.inputs["right"] else text for n, text in enumerate(texts))

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        pairs = [pair for example in examples for pair in example.inputs["pairs"]]
        is_right = [n < example.inputs["right"] for example in examples for n in range(len(example.inputs["pairs"]))]
        return pad_encodings(pairs, self.pad_id) | {"is_right": torch.tensor(is_right).float()}

    def make_runner(self, model: PreTrainedModel) -> ClassifierRunner:
        return ClassifierRunner.for_text(model, self.tokenizer, self.pad_id, self.max_length)

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        inputs = {name: tensor for name, tensor in batch.tensors.items() if name != "is_right"}
        logits = self.runner_for(model).logits(inputs, batch)[:, 0]
        sizes = [len(example.inputs["pairs"]) for example in batch.examples]
        losses = F.binary_cross_entropy_with_logits(logits, batch["is_right"], reduction="none")
        scores = Scores(torch.stack([own.sum() for own in losses.split(sizes)]))
        if not model.training:
            scores.predictions = [own.tolist() for own in logits.detach().cpu().split(sizes)]
        return scores

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        [example], [result] = examples, results
        logits = result["prediction"]
        if not example.labelled:
            scores = self.settings.activation(torch.tensor(logits)).tolist()
            return result | {"prediction": scores if scores[1:] else scores[0]}
        right = logits[: example.inputs["right"]]
        ranks = [[sum(other >= own for other in logits), logits.count(own) - 1] for own in right]
        first = example.inputs["passages"][logits.index(max(logits))]
        return result | {"prediction": first, "values": rank_values(ranks) | {"candidates": len(logits)}}

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        super().save_parts(model, folder)
        self.settings.save(folder)
