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
from plainloop.data.spans import has_no_answer, read_spans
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
        spans = read_spans(fields) if labelled else []
        if labelled and not spans and not self.options.may_abstain:
            raise UserError("the question has no answer. To allow that, set task_options.may_abstain: true.")
        room = self.max_length - len(self.tokenizer(question, "a", verbose=False)["input_ids"]) + 1
        if room < 8 or not context.strip():
            raise UserError(f"the context is empty, or the question leaves it no room in {self.max_length} tokens.")
        how = {
            "truncation": "only_second",
            "max_length": self.max_length,
            "stride": min(self.options.overlap, room // 2),
        }
        windows = self.tokenizer(question, context, return_overflowing_tokens=True, return_offsets_mapping=True, **how)

        examples = []
        for number, offsets in enumerate(windows["offset_mapping"]):
            inside = [position for position, part in enumerate(windows.sequence_ids(number)) if part == 1]
            span = [0, 0]  # The first token stands for no answer.
            if spans and offsets[inside[0]][0] <= spans[0][0] and spans[0][1] <= offsets[inside[-1]][1]:
                touched = [p for p in inside if offsets[p][1] > spans[0][0] and offsets[p][0] < spans[0][1]]
                span = [touched[0], touched[-1]] if touched else span
            inputs = {name: windows[name][number] for name in ("input_ids", "token_type_ids") if name in windows}
            inputs |= {"span": span, "first": inside[0], "offsets": [offsets[position] for position in inside]}
            examples.append(Example(inputs, len(offsets), int(labelled), labelled=labelled))
        if not fields.training:
            answers = [context[start:end] for start, end in spans] or [""] * labelled
            examples[-1].reference, examples[-1].references = next(iter(answers), None), answers or None
        examples[-1].inputs["context"] = context
        return examples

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
