"""One label, or a list of labels, for a text or a pair of texts."""

from contextlib import suppress
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from plainloop.batch import Batch, Example, pad_encodings
from plainloop.console import printable, say
from plainloop.data.fields import Fields
from plainloop.data.rows import RowSource
from plainloop.errors import UserError, choices
from plainloop.record import Record
from plainloop.scores import Result, Scores
from plainloop.tasks.labelled import LabelledTask


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("[") and value.endswith("]"))


def _vector_size(rows: list[Fields]) -> int:
    lists = []
    for fields in rows:
        with suppress(UserError):
            lists += [fields.items("label")] if not fields.class_names("label") else []
    sizes = {len(values) for values in lists}
    are_flags = all(isinstance(value, int | float) and value in (0, 1) for values in lists for value in values)
    return sizes.pop() if are_flags and len(sizes) == 1 and min(sizes) > 1 else 0


class Classification(LabelledTask):
    auto_class: Any = AutoModelForSequenceClassification
    roles: tuple[str, ...] = ("text", "text_pair", "label")
    produces = ("labels",)
    usual_metrics = ("accuracy", "f1")
    lora_task: str | None = "SEQ_CLS"
    outputs = ("prediction", "confidence")
    head_suffix = "ForSequenceClassification"
    vector_size = 0  # Of labels that are written as a 0 or 1 for each class.
    thresholds: dict[int, float] | None = None  # By class, from eval.threshold.

    def read_labels(self, fields: Fields) -> list[str]:
        values = fields.items("label") if is_list(fields.value("label")) else [fields.value("label")]
        if self.vector_size and not fields.class_names("label") and all(isinstance(v, int | float) for v in values):
            if len(values) != self.vector_size or not set(values) <= {0, 1}:
                raise UserError(f"'label' must be {self.vector_size} times 0 or 1, as in the first rows. Mend it.")
            if self.vector_size == 2 and values[0] != values[1]:
                fields.note("lists of two, such as [0, 1], are read as a flag for each class, and not as class ids")
            values = [number for number, flag in enumerate(values) if flag]
        return self.names_of(fields, values)

    def find_labels(self, source: RowSource) -> list[str]:
        return list(map(str, range(self.vector_size))) or super().find_labels(source)

    def study(self, sources: list[RowSource]) -> None:
        parts = sources[0].parts or sources[:1]
        first_rows = [Fields(row, self.config.data.columns, False) for part in parts for row in islice(part, 1000)]
        self.vector_size = _vector_size(first_rows)
        super().study(sources)
        if self.vector_size not in (0, len(self.labels)):
            raise UserError(
                f"'label' has a flag for {self.vector_size} classes, not {len(self.labels)}. Set model.labels."
            )
        own = not self.new_head and self.model_config.problem_type == "multi_label_classification"
        self.multi_label = own or any(is_list(fields.get("label")) for fields in first_rows)
        if self.multi_label and self.config.train.label_smoothing:
            raise UserError("train.label_smoothing is for one label per row, and these rows have lists. Set it to 0.")
        self.thresholds = self._thresholds_by_id()
        if len(self.labels) == 2 and not self.multi_label and "average_precision" in self.config.metric_names:
            say(
                printable(f"average_precision is of '{self.labels[1]}', the second class. model.labels sets the order.")
            )
        self.rows_at_once = max(16, 200_000 // len(self.labels))  # A result holds every class's probability.
        if not self.has_tokenizer:
            return
        # A decoder finds the end of a row by the pad token, so the model must know the one we use.
        known = (
            self.model_config.get_text_config().pad_token_id,
            self.tokenizer.pad_token_id,
            self.tokenizer.eos_token_id,
        )
        self.pad_id = next((token for token in known if token is not None), 0)

    def _thresholds_by_id(self) -> dict[int, float]:
        given = self.config.eval.threshold
        if given is None:
            return {}
        if not self.multi_label and (len(self.labels) != 2 or (isinstance(given, dict) and len(given) != 1)):
            raise UserError(
                "eval.threshold is for one of two classes, or for rows that have several labels. Remove it."
            )
        if isinstance(given, dict):
            if unknown := given.keys() - self.label_ids.keys():
                raise UserError(f"eval.threshold: '{min(unknown)}' is not one of {choices(min(unknown), self.labels)}")
            return {self.label_ids[name]: threshold for name, threshold in given.items()}
        if not self.multi_label:
            say(printable(f"'{self.labels[1]}' is predicted from a probability of {given} on (eval.threshold)."))
        return dict.fromkeys(range(len(self.labels)) if self.multi_label else [1], given)

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.multi_label, self.vector_size]

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        model = super().load_model(frozen_dtype)
        if self.has_tokenizer:
            model.config.get_text_config().pad_token_id = self.pad_id
        model.config.problem_type = "multi_label_classification" if self.multi_label else "single_label_classification"
        return model

    def encode_inputs(self, fields: Fields) -> tuple[dict[str, Any], int, str | None]:
        """What the model gets, its length, and why it had to be cut if it was."""
        texts = [fields.text("text")] + ([fields.text("text_pair")] if fields.get("text_pair") is not None else [])
        encoded = self.tokenizer(*texts, verbose=False)
        if too_long := self.excess(len(encoded["input_ids"])):
            encoded = self.tokenizer(*texts, truncation=True, max_length=self.max_length)
        if not encoded["input_ids"] or (fields.predicts and not "".join(texts).strip()):
            raise UserError(f"'{fields.column('text')}' is empty. Fill it in or remove the row.")
        inputs = {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}
        return inputs, len(encoded["input_ids"]), too_long

    def encode(self, fields: Fields) -> list[Example]:
        inputs, length, too_long = self.encode_inputs(fields)
        labelled = self.is_labelled(fields)
        ids = sorted(set(self.read_ids(fields))) if labelled else []
        if labelled and len(ids) != 1 and not self.multi_label:
            raise UserError("'label' is a list here, but one label in the first set's rows. Make them all lists.")
        reference = self.names(ids) if labelled else None
        return [Example(inputs | {"labels": ids}, length, int(labelled), reference, None, labelled, too_long)]

    def names(self, ids: list[int]) -> str | list[str]:
        return [self.labels[number] for number in ids] if self.multi_label else self.labels[ids[0]]

    def output(self, record: Record, examples: list[Example]) -> dict[str, Any]:
        """The confidence is the predicted class's probability; for several labels, each one's."""
        chances = record.values["probabilities"]
        confidence = [chances[name] for name in record.prediction] if self.multi_label else chances[record.prediction]
        return {"prediction": record.prediction, "confidence": confidence}

    def show(self, example: Example) -> str:
        text = super().show(example) if self.has_tokenizer else ""
        return f"{text} -> [[{', '.join(self.labels[n] for n in example.inputs['labels'])}]]"

    def collate_inputs(self, examples: list[Example]) -> dict[str, Tensor]:
        return pad_encodings([example.inputs for example in examples], self.pad_id)

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        tensors = self.collate_inputs(examples)
        targets = torch.zeros(len(examples), len(self.labels))
        for row, example in enumerate(examples):
            targets[row, example.inputs["labels"]] = 1
        return tensors | {"targets": targets, "labelled": torch.tensor([example.labelled for example in examples])}

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        inputs = {name: tensor for name, tensor in batch.tensors.items() if name not in ("targets", "labelled")}
        logits = self.runner_for(model).logits(inputs, batch)
        if self.multi_label:
            loss = F.binary_cross_entropy_with_logits(logits, batch["targets"], reduction="none").mean(-1)
        else:
            smoothing = self.config.train.label_smoothing * model.training
            loss = F.cross_entropy(logits, batch["targets"], reduction="none", label_smoothing=smoothing)
        if model.training:
            return Scores(loss)
        if self.multi_label:
            chosen, probabilities = logits > 0, logits.sigmoid()
        else:
            chosen, probabilities = logits.argmax(-1), logits.softmax(-1)
        return Scores(loss * batch["labelled"], values={"probabilities": probabilities}, predictions=chosen)

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        """Any threshold is applied, and classes get their names."""
        result = super().join_results(examples, results)
        values = result["values"]
        if not isinstance(values.get("probabilities"), list):  # A subclass's `score` gives results of its own.
            return result
        chosen = result["prediction"]
        ids = [index for index, flag in enumerate(chosen) if flag] if self.multi_label else [chosen]
        for index, threshold in (self.thresholds or {}).items():
            is_reached = values["probabilities"][index] >= threshold
            if self.multi_label:
                ids = sorted({*ids, index} if is_reached else set(ids) - {index})
            else:
                ids = [index if is_reached else 1 - index]
        by_name = dict(zip(self.labels, values["probabilities"], strict=True))
        return result | {"prediction": self.names(ids), "values": values | {"probabilities": by_name}}
