"""From the results of a row's examples to its Record."""

from dataclasses import replace
from itertools import islice
from typing import Any

from transformers import PreTrainedModel

from plainloop.batch import Batch, Example
from plainloop.data.fields import find_value
from plainloop.errors import UserError
from plainloop.evaluation.plan import EncodedRow
from plainloop.record import Record
from plainloop.scores import Result, Scores
from plainloop.tasks.base import Task, generate_in_rounds

_SEEN_ENDS = 250  # Characters.


def add_texts(task: Any, model: PreTrainedModel, batch: Batch, scores: Scores, results: list[Result]) -> None:
    """Generate for each example, going on from what `score` has computed, and put the text into its result."""
    count = task.config.eval.generate.samples
    if count > 1 and hasattr(task, "generate_samples"):
        groups = task.generate_samples(model, batch, scores, count)
    else:
        groups = generate_in_rounds(task, model, batch, scores, count)
    for result, samples in zip(results, groups, strict=True):
        result.update(prediction=samples[0].text, cut_off=samples[0].cut_off, thought=samples[0].thought)
        result["raw"] = samples[0].raw
        if samples[0].messages:
            result.update(messages=samples[0].messages, episode=samples[0].episode)
        if count > 1:
            result["samples"] = [sample.text for sample in samples]
        if count > 1 and any(sample.raw not in (None, sample.text) or sample.cut_off for sample in samples):
            result["sample_parts"] = [{"raw": s.raw, "thought": s.thought, "cut_off": s.cut_off} for s in samples]


def to_records(task: Task, rows: list[EncodedRow], results: list[Result], with_bytes: bool = False) -> list[Record]:
    """`results` has one for each example, in the rows' order."""
    remaining = iter(results)
    records = []
    for row in rows:
        last = row[-1]
        record = Record(
            index=last.index,
            hash=last.hash,
            tokens=sum(example.targets for example in row),
            reference=last.reference,
            references=last.references,
            group=last.group,
            row=last.row,
            columns={column: find_value(last.row, column) for column in task.config.eval.keep_columns},
            truncated=next((example.too_long for example in row if example.too_long), None),
            where=last.where,
        )
        record = replace(record, **task.join_results(row, list(islice(remaining, len(row)))))
        if record.truncated and task.has_tokenizer and "input_ids" in last.inputs:
            record.seen = _both_ends(task.tokenizer.decode(last.inputs["input_ids"]))
        if with_bytes and "log_likelihoods" not in record.values:
            record.values = record.values | {"bytes": _target_bytes(task, row)}
        records.append(record)
    return records


def _both_ends(text: str) -> str:
    return text if len(text) <= 2 * _SEEN_ENDS else f"{text[:_SEEN_ENDS]} ... {text[-_SEEN_ENDS:]}"


def _target_bytes(task: Task, row: EncodedRow) -> int:
    """The pieces are joined first, as a character may lie across two."""
    ids = [token for example in row for token in _target_ids(example)]
    return len(task.tokenizer.decode(ids, skip_special_tokens=True).encode())


def _target_ids(example: Example) -> list[int]:
    inputs = example.inputs
    if "decoder_ids" in inputs:
        return inputs["decoder_ids"][len(inputs["decoder_ids"]) - example.targets :]
    if "spans" in inputs:
        return [token for start, end in inputs["spans"] for token in inputs["input_ids"][start:end]]
    raise UserError("bits_per_byte is for a language model that predicts each next token. Remove it.")
