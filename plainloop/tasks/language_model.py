"""What the tasks with a language-model head share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Example
from plainloop.data.fields import Fields
from plainloop.models.load import Tokenizer
from plainloop.record import Record
from plainloop.runners.base import RunnerOptions
from plainloop.tasks.base import Task


class LanguageModelTask(Task):
    produces: tuple[str, ...] = ("tokens", "text")
    usual_metrics: tuple[str, ...] = ("token_accuracy",)
    outputs: tuple[str, ...] = ("prediction", "cut_off", "thought", "samples")

    def output(self, record: Record, examples: list[Example]) -> dict[str, Any]:
        found = {name: getattr(record, name) for name in self.outputs}
        return {name: value for name, value in found.items() if value or name == "prediction"}


def runner_options(task: Task, model: PreTrainedModel) -> RunnerOptions:
    return RunnerOptions(
        tokenizer=task.tokenizer,
        pad_id=task.pad_id,
        max_length=task.max_length,
        position_limit=task.position_limit,
        probe=task.probe(model),
        trains=task.config.trains,
        label_smoothing=task.config.train.label_smoothing,
        generate=task.config.eval.generate,
        seed=task.config.seed,
    )


class UnknownTokens:
    """Notes a row whose targets hold the tokenizer's unknown token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        is_special_too = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self.id = None if is_special_too else tokenizer.unk_token_id
        self.name = tokenizer.unk_token

    def note(self, fields: Fields, targets: Iterable[int]) -> None:
        if self.id is not None and self.id in targets:
            fields.note(
                f"the target has characters that the tokenizer turns into {self.name}, so the model cannot write them. "
                "List them in model.add_tokens"
            )


def target_tensors(rows: list[list[int]], spans: list[Any], width: int) -> dict[str, Tensor]:
    """Each target, its row, and where the state that predicts it stands in the padded rows laid end to end."""
    pairs = []
    for row, row_spans in enumerate(spans):
        for start, end in row_spans:
            pairs += [(row, position) for position in range(start, end)]
    targets = torch.tensor([rows[row][position] for row, position in pairs], dtype=torch.long)
    row_of_target, positions = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T.contiguous()
    return {"targets": targets, "owners": row_of_target, "places": row_of_target * width + positions - 1}


def mark_targets(tokenizer: Tokenizer, ids: list[int], spans: list[Any]) -> str:
    text, done = "", 0
    for start, end in spans:
        text += f"{tokenizer.decode(ids[done:start])}[[{tokenizer.decode(ids[start:end])}]]"
        done = end
    return text + tokenizer.decode(ids[done:])
