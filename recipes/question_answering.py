"""Extractive answers: a span of the context. A long context is read in overlapping windows, and gives one answer."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForQuestionAnswering, PreTrainedModel

from plainloop.batch import Batch, Example, pad_encodings
from plainloop.config import RunConfig, limited, with_defaults
from plainloop.data.fields import Fields
from plainloop.data.rows import RowSource
from plainloop.data.spans import has_no_answer, read_answers
from plainloop.errors import UserError
from plainloop.runners.classifier import ClassifierRunner
from plainloop.scores import Scores
from plainloop.tasks.base import Task


class QuestionAnswering(Task):
    auto_class = AutoModelForQuestionAnswering
    roles = ("question", "context", "answers")
    produces = ("text",)
    usual_metrics = ("exact_match", "token_f1")
    lora_task = "QUESTION_ANS"
    head_modules = ("qa_outputs",)

    @dataclass
    class Options:
        overlap: int = limited(128, at_least=0)  # Tokens that two windows share.
        max_answer_tokens: int = limited(30, at_least=1)
        may_abstain: bool | None = None  # Whether it may answer with nothing. null: if a set's first rows do.

    def resolve(self, config: RunConfig) -> RunConfig:
        return super().resolve(with_defaults(config, {"eval.normalizer": "squad"}))

    def study(self, sources: list[RowSource]) -> None:
        if self.options.may_abstain is None:
            rows = (Fields(row, self.config.data.columns, False) for own in sources for row in islice(own, 1000))
            self.options.may_abstain = any(map(has_no_answer, rows))

    def encode(self, fields: Fields) -> list[Example]:
        question, context = fields.text("question").strip(), fields.text("context")
        labelled = fields.has_target("answers")
        answers, place = read_answers(fields) if labelled else ([], None)
        if labelled and not answers and not self.options.may_abstain:
            raise UserError("the question has no answer. To allow that, set task_options.may_abstain: true.")
        room = self.max_length - len(self.tokenizer(question, "a", verbose=False)["input_ids"]) + 1
        if room < 8 or not context.strip():
            raise UserError(f"the context is empty, or the question leaves it no room in {self.max_length} tokens.")
        windows = self.windows(question, context, place, min(self.options.overlap, room // 2))

        size = len(self.tokenizer.tokenize(context[slice(*place)])) if place else 0
        if size > self.options.max_answer_tokens:
            fields.note("the answer is longer than task_options.max_answer_tokens, so it can never be predicted whole")
        is_missed = place is not None and not any(window["span"][1] for window in windows)
        if is_missed and fields.training:  # With so much overlap, some window holds it.
            closer = self.windows(question, context, place, min(size, room - 1)) if size <= room else []
            holding = [window for window in closer if window["span"][1]]
            windows, is_missed = windows + holding[:1], not holding
        if is_missed:
            fields.note("no window holds the whole answer. Raise task_options.overlap or model.max_length")

        has_loss = labelled and not is_missed and (place is not None or not answers)
        examples = [Example(own, len(own["input_ids"]), int(has_loss), labelled=labelled) for own in windows]
        if labelled and not fields.training:
            last = examples[-1]
            last.references, last.has_no_loss = answers or [""], not has_loss
            last.reference = last.references[0]
        examples[-1].inputs["context"] = context
        return examples

    def windows(self, question: str, context: str, place: tuple[int, int] | None, overlap: int) -> list[dict[str, Any]]:
        how = {"truncation": "only_second", "max_length": self.max_length, "stride": overlap}
        encoded = self.tokenizer(question, context, return_overflowing_tokens=True, return_offsets_mapping=True, **how)
        windows = []
        for number, offsets in enumerate(encoded["offset_mapping"]):
            inside = [position for position, part in enumerate(encoded.sequence_ids(number)) if part == 1]
            span = [0, 0]  # The first token stands for no answer.
            if place and offsets[inside[0]][0] <= place[0] and place[1] <= offsets[inside[-1]][1]:
                touched = [p for p in inside if offsets[p][1] > place[0] and offsets[p][0] < place[1]]
                span = [touched[0], touched[-1]] if touched else span
            inputs = {name: encoded[name][number] for name in ("input_ids", "token_type_ids") if name in encoded}
            windows.append(inputs | {"span": span, "first": inside[0], "offsets": [offsets[p] for p in inside]})
        return windows

    def show(self, example: Example) -> str:
        ids, (start, end) = example.inputs["input_ids"], example.inputs["span"]
        return "{} [[{}]] {}".format(*map(self.tokenizer.decode, (ids[:start], ids[start : end + 1], ids[end + 1 :])))

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        tensors = pad_encodings([example.inputs for example in examples], self.pad_id)
        return tensors | {"spans": torch.tensor([example.inputs["span"] for example in examples])}

    def make_runner(self, model: PreTrainedModel) -> ClassifierRunner:
        def both_ends(output: Any) -> Tensor:
            return torch.stack([output.start_logits, output.end_logits], -1)

        return ClassifierRunner.for_text(model, self.tokenizer, self.pad_id, self.max_length, both_ends)

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        logits = self.runner_for(model).logits({name: batch[name] for name in batch.tensors if name != "spans"}, batch)
        logits = logits.masked_fill(batch["attention_mask"][..., None] == 0, -torch.inf)  # Else padding would count.
        loss = F.cross_entropy(logits, batch["spans"], reduction="none").mean(1)
        if model.training:
            return Scores(loss)
        return Scores(loss, predictions=list(map(self.best_span, batch.examples, logits.detach().cpu().numpy())))

    def best_span(self, example: Example, logits: np.ndarray) -> dict[str, Any]:
        """A window's likeliest span, with its merit and that of no answer."""
        first, offsets = example.inputs["first"], example.inputs["offsets"]
        starts, ends = logits[first : first + len(offsets)].T
        lengths = np.arange(len(ends)) - np.arange(len(starts))[:, None] + 1
        allowed = (lengths >= 1) & (lengths <= self.options.max_answer_tokens)
        merits = np.where(allowed, starts[:, None] + ends, -np.inf)
        start, end = divmod(int(merits.argmax()), len(ends))
        return {"merit": merits.max(), "no_answer": logits[0].sum(), "span": [offsets[start][0], offsets[end][1]]}

    def join_results(self, examples: list[Example], results: list[dict[str, Any]]) -> dict[str, Any]:
        windows = [result["prediction"] for result in results]
        best = max(windows, key=lambda window: window["merit"])
        abstains = self.options.may_abstain and min(window["no_answer"] for window in windows) > best["merit"]
        answer = "" if abstains else examples[-1].inputs["context"][slice(*best["span"])]
        return super().join_results(examples, results) | {"prediction": answer.strip()}
