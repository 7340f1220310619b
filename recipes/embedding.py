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

from metrics.ranks import mrr_at, ndcg_at, recall_at
from plainloop.batch import Batch, Example, pad, pad_inputs
from plainloop.config import Config, Source, limited
from plainloop.data.fields import Fields, read_column
from plainloop.data.sources import open_source
from plainloop.errors import UserError
from plainloop.models.sentences import SentenceSettings
from plainloop.runners.classifier import ClassifierRunner
from plainloop.scores import Result, Scores
from plainloop.tasks.base import RunOn, Task
from plainloop.tensors import send

recall_at_1, recall_at_10, ndcg_at_10, mrr_at_10 = recall_at(1), recall_at(10), ndcg_at(10), mrr_at(10)


class Embedding(Task):
    auto_class = AutoModel
    roles = ("query", "positive", "negatives", "text")  # `text` is a passage alone, in a corpus or to predict.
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

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.sentences.fingerprint()]

    def encode(self, fields: Fields) -> list[Example]:
        if fields.predicts:
            role = next((role for role in ("query", "text", "positive") if fields.has(role)), "text")
            return [self.example([fields.text(role)], has_query=role == "query")]
        texts = [fields.text("query"), fields.text("positive"), *fields.texts("negatives")]
        return [self.example(texts, has_query=True)]

    def example(self, texts: list[str], has_query: bool) -> Example:
        if not all(text.strip() for text in texts):
            raise UserError("a text is empty. Fill it in or remove the row.")
        kinds = ["query" if has_query else "document"] + ["document"] * (len(texts) - 1)
        each = [self.sentences.tokenize(*pair) for pair in zip(texts, kinds, strict=True)]
        length, is_pair = sum(len(text["ids"]) for text in each), len(texts) > 1
        return Example({"texts": each}, length, int(is_pair), texts[1] if is_pair else None, labelled=is_pair)

    def show(self, example: Example) -> str:
        first, *others = (self.tokenizer.decode(text["ids"]) for text in example.inputs["texts"])
        return "\n".join([first, *(f"[[{text}]]" for text in others[:1]), *others[1:]])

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
        passages = F.normalize(torch.cat([own[1:2] for own in vectors] + [own[2:] for own in vectors]))
        texts = [e.inputs["texts"][1] for e in examples] + [text for e in examples for text in e.inputs["texts"][2:]]
        first_with: dict[Any, int] = {}
        same = send([first_with.setdefault(_key(text), index) for index, text in enumerate(texts)], queries.device)
        is_a_copy = (same[: len(queries), None] == same).fill_diagonal_(False)  # Of the query's own positive.
        logits = (self.options.scale * queries @ passages.T).masked_fill(is_a_copy, -math.inf)
        return -logits.log_softmax(-1).diagonal()

    def before_scoring(self, model: PreTrainedModel, examples: Iterable[Example], run_on: RunOn) -> None:
        """Embed the pool: each distinct passage of the set and the corpus."""
        pool: dict[Any, tuple[dict[str, Any], str]] = {}
        for example in examples:
            for index, text in enumerate(example.inputs["texts"][1:]):
                pool.setdefault(
                    _key(text), (text, self.tokenizer.decode(text["ids"], True) if index else example.reference)
                )
        for written in read_column(self.other_sources.get("corpus", []), "text", self.config.data.columns):
            text = self.sentences.tokenize(written, "document")
            pool.setdefault(_key(text), (text, written))
        passages = [Example({"texts": [text]}, len(text["ids"]), 0) for text, _ in pool.values()]
        self.pool = F.normalize(run_on(lambda batch: self.embed(model, batch)[0], passages))
        self.pool_texts, self.pool_indices = [text for _, text in pool.values()], {key: n for n, key in enumerate(pool)}

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        [vectors] = self.embed(model, batch)
        if self.config.predicts:
            return Scores(0 * vectors[:, 0], predictions=vectors)
        with torch.autocast(vectors.device.type, enabled=False):  # Half precision would make ties.
            logits = self.options.scale * F.normalize(vectors) @ self.pool.T
        own = send([self.pool_indices[_key(example.inputs["texts"][1])] for example in batch.examples], logits.device)
        right = logits.gather(1, own[:, None])
        values = {"rank": (logits >= right).sum(1), "tied": (logits == right).sum(1) - 1}
        return Scores(F.cross_entropy(logits, own, reduction="none"), values=values, predictions=logits.argmax(1))

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        [result] = results
        return result if self.config.predicts else result | {"prediction": self.pool_texts[result["prediction"]]}

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        super().save_parts(model, folder)
        self.sentences.save(folder, self.model_config.get_text_config().hidden_size)


def _key(text: dict[str, Any]) -> tuple[int, ...]:
    """Two passages are the same if the model gets the same tokens."""
    return tuple(text["ids"])
