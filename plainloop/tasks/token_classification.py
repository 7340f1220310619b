"""A tag for each word, as in named-entity recognition. A word's first sub-word carries its tag."""

from typing import Any

import regex
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForTokenClassification, PreTrainedModel

from plainloop.batch import Batch, Example, pad, pad_inputs
from plainloop.config import Config
from plainloop.data.fields import Fields, as_text
from plainloop.data.rows import RowSource
from plainloop.errors import UserError
from plainloop.labels import entities, is_unnamed
from plainloop.models.held import held_tokenizer
from plainloop.models.load import load_tokenizer
from plainloop.record import Record
from plainloop.scores import Result, Scores
from plainloop.tasks.labelled import LabelledTask
from plainloop.text import UNSPACED

IGNORED = -100
# In raw text: a character of a script without spaces, a run of letters and digits, or any other sign.
_WORD = regex.compile(rf"{UNSPACED}|(?:(?!{UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])+|\S")


class TokenClassification(LabelledTask):
    auto_class = AutoModelForTokenClassification
    roles = ("tokens", "tags", "text")
    produces = ("tags",)
    usual_metrics = ("entity_f1",)
    lora_task = "TOKEN_CLS"
    head_suffix = "ForTokenClassification"
    target_role = "tags"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if getattr(self.tokenizer, "add_prefix_space", None) is False:  # Else RoBERTa and GPT-2 glue words together.
            self.tokenizer = load_tokenizer(self.config.model, held_tokenizer(self.config.given), add_prefix_space=True)

    def read_labels(self, fields: Fields) -> list[str]:
        return self.names_of(fields, fields.items("tags"))

    def study(self, sources: list[RowSource]) -> None:
        super().study(sources)
        is_evaluated = len(sources) > int(self.config.trains)
        if is_evaluated and all(map(is_unnamed, self.labels)) and "entity_f1" in self.config.metric_names:
            raise UserError(
                "entity_f1 needs the tags' names, and here they are only numbers. List the names in their order, as in "
                "model.labels: [O, B-LOC, I-LOC], or set eval.metrics: [accuracy]."
            )

    def encode(self, fields: Fields) -> list[Example]:
        is_raw = fields.predicts and fields.has("text") and not fields.has("tokens")
        found = list(_WORD.finditer(fields.text("text"))) if is_raw else []
        words = [word[0] for word in found] if is_raw else [as_text(w, "tokens") for w in fields.items("tokens")]
        labelled = self.is_labelled(fields)
        tags = self.read_ids(fields) if labelled else []
        if labelled and len(tags) != len(words):
            raise UserError(f"there are {len(words)} tokens but {len(tags)} tags. Give each token one tag.")
        if not words:
            return []
        encoded = self.tokenizer(words, is_split_into_words=True, verbose=False)
        if too_long := self.excess(len(encoded["input_ids"])):
            encoded = self.tokenizer(words, is_split_into_words=True, truncation=True, max_length=self.max_length)
        firsts: list[int | None] = [None] * len(words)  # None: cut off, or a word that the tokenizer drops.
        labels = [IGNORED] * len(encoded["input_ids"])
        for position, word in enumerate(encoded.word_ids()):
            if word is not None and firsts[word] is None:
                firsts[word], labels[position] = position, tags[word] if labelled else IGNORED
        inputs = {"input_ids": encoded["input_ids"], "labels": labels, "firsts": firsts}
        if is_raw:
            inputs |= {"text": fields.text("text"), "offsets": [word.span() for word in found]}
        reference = [self.labels[tag] for tag in tags] if labelled else None
        return [Example(inputs, len(labels), len(labels) - labels.count(IGNORED), reference, None, labelled, too_long)]

    def output(self, record: Record, examples: list[Example]) -> dict[str, Any]:
        """A tag for each of a row's `tokens`; or the entities in its `text`, with their character offsets."""
        if not (offsets := examples[0].inputs.get("offsets")):
            return {"prediction": record.prediction}
        found = []
        for kind, first, last in sorted(entities(record.prediction), key=lambda entity: entity[1]):
            start, end = offsets[first][0], offsets[last][1]
            found.append({"type": kind, "text": examples[0].inputs["text"][start:end], "start": start, "end": end})
        return {"prediction": found}

    def show(self, example: Example) -> str:
        pairs = zip(
            self.tokenizer.convert_ids_to_tokens(example.inputs["input_ids"]), example.inputs["labels"], strict=True
        )
        return " ".join(token if label == IGNORED else f"{token}[[{self.labels[label]}]]" for token, label in pairs)

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        tensors = pad_inputs([example.inputs["input_ids"] for example in examples], self.pad_id)
        return tensors | {"targets": pad([example.inputs["labels"] for example in examples], IGNORED)}

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        logits = self.runner_for(model).logits(inputs, batch)
        smoothing = self.config.train.label_smoothing * model.training
        losses = F.cross_entropy(
            logits.flatten(0, 1), batch["targets"].flatten(), reduction="none", label_smoothing=smoothing
        )
        loss = losses.view_as(batch["targets"]).sum(-1)
        return Scores(loss, predictions=None if model.training else logits.argmax(-1))

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        """Each word gets the tag of its first token."""
        result = super().join_results(examples, results)
        chosen = result.get("prediction")
        if not chosen or isinstance(chosen[0], str):  # A subclass's `score` gives results of its own.
            return result
        tags = ["O" if first is None else self.labels[chosen[first]] for first in examples[-1].inputs["firsts"]]
        return result | {"prediction": tags, "values": result["values"] | {"words": len(tags)}}
