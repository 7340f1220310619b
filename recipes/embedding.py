"""An embedding model: each query must pick its own passage among all that the step holds, or the evaluation set."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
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
from plainloop.data.passages import PASSAGE_ROLES, Judgements, columns_of, read_candidates, read_query
from plainloop.data.rows import RowSource
from plainloop.data.sources import open_source
from plainloop.errors import UserError
from plainloop.models.sentences import SentenceSettings
from plainloop.runners.classifier import ClassifierRunner
from plainloop.scores import Result, Scores, sum_by_example
from plainloop.tasks.base import RunOn, Task
from plainloop.tensors import send

recall_at_1, recall_at_10, ndcg_at_10, mrr_at_10 = recall_at(1), recall_at(10), ndcg_at(10), mrr_at(10)
Places = Sequence[Sequence[int]]  # For each query, some of the passages.
Key = tuple[int, ...]  # Two texts are the same if the model gets the same tokens.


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
        self.known_positives: dict[int, set[Key]] = {}
        if self.judgements.lacks_negatives and self.config.train.batch_size == 1:
            raise UserError("With train.batch_size 1 and no `negatives`, there is nothing to learn from. Raise it.")

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.sentences.fingerprint()]

    def encode(self, fields: Fields) -> list[Example]:
        if fields.predicts:
            has_query = bool(columns_of(fields, "query"))
            [text, *others] = [read_query(fields)] if has_query else read_candidates(fields)
            if others or not text.strip():
                raise UserError("a row needs one text to embed. Fill it in or remove the row.")
            own = self.sentences.tokenize(text, "query" if has_query else "document")
            return [Example({"texts": [own]}, len(own["ids"]), 0, labelled=False)]
        row = self.judgements.read(fields)
        texts = [self.sentences.tokenize(row.query, "query")]
        texts += [self.sentences.tokenize(text, "document") for text in row.positives + row.negatives]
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
        places = defaultdict(list)
        for place, text in enumerate(text for example in examples for text in example.inputs["texts"][1:]):
            places[_key(text)].append(place)
        in_the_step = _positives_by_query(examples)
        right = [in_the_step[_query(example)] | self.positives_of(example) for example in examples]
        right_places = [[place for key in places.keys() & keys for place in places[key]] for keys in right]
        starts = accumulate((len(own) - 1 for own in vectors), initial=0)
        own_places = [range(start, start + e.targets) for start, e in zip(starts, examples, strict=False)]
        return _losses(self.options.scale * queries @ passages.T, own_places, right_places)

    def positives_of(self, example: Example) -> set[Key]:
        """Those of the query's rows in the whole set."""
        if (query := example.inputs["query"]) not in self.known_positives:
            if not (texts := self.judgements.positives_of(query)):
                return set()
            self.known_positives[query] = {_key(self.sentences.tokenize(text, "document")) for text in texts}
        return self.known_positives[query]

    def before_scoring(self, model: PreTrainedModel, examples: Iterable[Example], run_on: RunOn) -> None:
        """Embed the pool: each distinct passage of the set and the corpus."""
        pool: dict[Key, tuple[dict[str, Any], str]] = {}
        self.positives = _positives_by_query(examples)
        for example in examples:
            for text, written in zip_longest(example.inputs["texts"][1:], example.references or [example.reference]):
                pool.setdefault(_key(text), (text, written or self.tokenizer.decode(text["ids"], True)))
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
        own = [[self.pool_indices[key] for key in _positives(example)] for example in batch.examples]
        right = [[self.pool_indices[key] for key in self.positives[_query(example)]] for example in batch.examples]
        rows, columns = _pairs(right, logits.device)
        of_right = logits[rows, columns][:, None]
        ranks = torch.stack([(logits[rows] >= of_right).sum(1), (logits[rows] == of_right).sum(1) - 1], 1)
        values = {"ranks": [part.tolist() for part in ranks.cpu().split(list(map(len, right)))]}
        return Scores(_losses(logits, own, right), values=values, predictions=logits.argmax(1))

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        [result] = results
        if self.config.predicts:
            return result
        values = rank_values(result["values"]["ranks"]) | {"candidates": len(self.pool)}
        return result | {"prediction": self.pool_texts[result["prediction"]], "values": values}

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        super().save_parts(model, folder)
        self.sentences.save(folder, self.model_config.get_text_config().hidden_size)


def _losses(logits: Tensor, own: Places, right: Places) -> Tensor:
    """For each query, the sum over its `own` positives. Each competes with the passages that are not `right`."""
    wrong = logits.index_put(_pairs(right, logits.device), logits.new_full((), -math.inf))
    rows, columns = _pairs(own, logits.device)
    positives = logits[rows, columns]
    losses = torch.cat([positives[:, None], wrong[rows]], 1).logsumexp(1) - positives
    return sum_by_example(losses, rows, len(logits))


def _pairs(places: Places, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, columns = send([(row, place) for row, own in enumerate(places) for place in own], device).T
    return rows, columns


def _key(text: dict[str, Any]) -> Key:
    return tuple(text["ids"])


def _query(example: Example) -> Key:
    return _key(example.inputs["texts"][0])


def _positives(example: Example) -> list[Key]:
    return [_key(text) for text in example.inputs["texts"][1 : 1 + example.targets]]


def _positives_by_query(examples: Iterable[Example]) -> dict[Key, set[Key]]:
    found = defaultdict(set)
    for example in examples:
        found[_query(example)].update(_positives(example))
    return found
