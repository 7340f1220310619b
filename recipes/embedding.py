"""An embedding model: each query must pick its own passage among all that the step holds, or the evaluation set."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, PreTrainedModel

from metrics.ranks import mrr_at, ndcg_at, rank_values, recall_at
from plainloop.batch import Batch, Example, pad, pad_inputs
from plainloop.config import Config, Source, limited
from plainloop.data.fields import Fields, read_column
from plainloop.data.matches import Places, Pool, StepMatches, as_indices
from plainloop.data.passages import PASSAGE_ROLES, Judgements, read_one_text
from plainloop.data.rows import RowSource
from plainloop.data.sources import open_source
from plainloop.errors import UserError
from plainloop.models.sentences import SentenceSettings
from plainloop.runners.classifier import ClassifierRunner
from plainloop.scores import Result, Scores, sum_by_example
from plainloop.tasks.base import RunOn, Task

recall_at_1, recall_at_10, ndcg_at_10, mrr_at_10 = recall_at(1), recall_at(10), ndcg_at(10), mrr_at(10)


class Embedding(Task):
    auto_class = AutoModel
    roles = PASSAGE_ROLES
    usual_metrics = tuple(f"recipes.embedding.{n}" for n in ("recall_at_1", "recall_at_10", "ndcg_at_10", "mrr_at_10"))
    lora_task = "FEATURE_EXTRACTION"
    rows_at_once = 512

    @dataclass
    class Options:
        scale: float = limited(20.0, above=0)  # Cosines are multiplied by it.
        corpus: str | None = None  # A file of `text` rows, which queries are also ranked against in evaluation.
        query_prompt: str | None = None  # null: the model's own.
        document_prompt: str | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        prompts = {"query": self.options.query_prompt, "document": self.options.document_prompt}
        self.sentences = SentenceSettings(self.config, self.model_config, self.tokenizer, prompts)
        self.max_length = self.sentences.max_length
        if self.options.corpus:
            self.other_sources["corpus"] = open_source(Source(self.options.corpus), self.config, list(self.roles))

    def study(self, sources: list[RowSource]) -> None:
        self.judgements = Judgements(sources, self.config.data.columns, self.config.trains)
        self.matches = StepMatches(self.judgements, self.tokenize_passage)
        if self.judgements.lacks_negatives and self.config.train.batch_size == 1:
            raise UserError("With train.batch_size 1 and no `negatives`, there is nothing to learn from. Raise it.")

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.sentences.fingerprint()]

    def tokenize_passage(self, text: str) -> dict[str, Any]:
        return self.sentences.tokenize(text, "document")

    def encode(self, fields: Fields) -> list[Example]:
        if fields.predicts:
            own = self.sentences.tokenize(*read_one_text(fields))
            return [Example({"texts": [own]}, len(own["ids"]), 0, labelled=False)]
        row = self.judgements.read(fields)
        passages = map(self.tokenize_passage, row.positives + row.negatives)
        texts = [self.sentences.tokenize(row.query, "query"), *passages]
        length = sum(len(text["ids"]) for text in texts)
        example = Example({"texts": texts, "query": row.key}, length, targets=len(row.positives))
        example.reference = next(iter(row.positives), None)
        example.references = row.positives if row.positives[1:] else None
        return [example]

    def show(self, example: Example) -> str:
        texts = [self.tokenizer.decode(text["ids"]) for text in example.inputs["texts"]]
        return "\n".join(f"[[{text}]]" if 0 < n <= example.targets else text for n, text in enumerate(texts))

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        """Queries are short, so they are padded apart from the passages."""
        tensors: dict[str, Tensor] = {}
        for part, own in (("first", slice(1)), ("others", slice(1, None))):
            if texts := [text for example in examples for text in example.inputs["texts"][own]]:
                padded = pad_inputs([text["ids"] for text in texts], self.pad_id)
                padded["pooled"] = pad([text["pooled"] for text in texts], 0)
                tensors |= {f"{part}_{name}": tensor for name, tensor in padded.items()}
        return tensors

    def make_runner(self, model: PreTrainedModel) -> ClassifierRunner:
        return ClassifierRunner.for_text(model, self.tokenizer, self.pad_id, self.max_length, lambda output: output[0])

    def embed(self, model: PreTrainedModel, batch: Batch, parts: tuple[str, ...] = ("first",)) -> list[Tensor]:
        inputs = [{name: batch[f"{part}_{name}"] for name in ("input_ids", "attention_mask")} for part in parts]
        states = self.runner_for(model).logits_of_each(inputs, batch)
        return [self.sentences.pool(own, batch[f"{part}_pooled"]) for own, part in zip(states, parts, strict=True)]

    def vectors(self, model: PreTrainedModel, batch: Batch) -> list[Tensor]:
        queries, others = self.embed(model, batch, ("first", "others"))
        sizes = [len(example.inputs["texts"]) - 1 for example in batch.examples]
        pairs = zip(queries, others.split(sizes), strict=True)
        return [torch.cat([query[None], passages]) for query, passages in pairs]

    def step_loss(self, vectors: list[Tensor], examples: list[Example]) -> Tensor:
        queries = F.normalize(torch.stack([own[0] for own in vectors]))
        passages = F.normalize(torch.cat([own[1:] for own in vectors]))
        return _losses(self.options.scale * queries @ passages.T, *self.matches.places(examples))

    def before_scoring(self, model: PreTrainedModel, examples: Iterable[Example], run_on: RunOn) -> None:
        corpus = read_column(self.other_sources.get("corpus", []), "text", self.config.data.columns)
        self.pool = Pool(examples, corpus, self.tokenize_passage, self.tokenizer)
        self.pool_vectors = F.normalize(run_on(lambda batch: self.embed(model, batch)[0], self.pool.examples))

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        [vectors] = self.embed(model, batch)
        if self.config.predicts:
            return Scores(0 * vectors[:, 0], predictions=vectors)
        with torch.autocast(vectors.device.type, enabled=False):  # Half precision would make ties.
            logits = self.options.scale * F.normalize(vectors) @ self.pool_vectors.T
        own, right = self.pool.places(batch.examples)
        rows, columns = as_indices(right, logits.device)
        of_right = logits[rows, columns][:, None]
        ranks = torch.stack([(logits[rows] >= of_right).sum(1), (logits[rows] == of_right).sum(1) - 1], 1)
        values = {"ranks": [part.tolist() for part in ranks.cpu().split(list(map(len, right)))]}
        return Scores(_losses(logits, own, right), values=values, predictions=logits.argmax(1))

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        [result] = results
        if self.config.predicts:
            return result
        values = rank_values(result["values"]["ranks"]) | {"candidates": len(self.pool.texts)}
        return result | {"prediction": self.pool.texts[result["prediction"]], "values": values}

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        super().save_parts(model, folder)
        self.sentences.save(folder, self.model_config.get_text_config().hidden_size)


def _losses(logits: Tensor, own: Places, right: Places) -> Tensor:
    """For each query, the sum over its `own` positives. Each competes with the passages that are not `right`."""
    wrong = logits.index_put(as_indices(right, logits.device), logits.new_full((), -math.inf))
    rows, columns = as_indices(own, logits.device)
    positives = logits[rows, columns]
    losses = torch.cat([positives[:, None], wrong[rows]], 1).logsumexp(1) - positives
    return sum_by_example(losses, rows, len(logits))
