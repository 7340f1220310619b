"""Rows to answers, by evaluation's own path. Every row gets one, or else an error."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from accelerate import Accelerator

from plainloop.batch import Example
from plainloop.config import RunConfig, updated
from plainloop.console import say
from plainloop.data.encoder import known_columns
from plainloop.data.encoding import encode_row
from plainloop.data.rows import Row, RowSource
from plainloop.data.shape import load_map, shape_each
from plainloop.data.sources import open_source
from plainloop.errors import UserError
from plainloop.evaluation.plan import EncodedRow, mark_row
from plainloop.evaluation.records import to_records
from plainloop.hashes import digest
from plainloop.scores import Result
from plainloop.startup.checks import check_threshold
from plainloop.tasks import load_task, load_task_class
from plainloop.tasks.base import Task

_TRIED = 20  # If so many rows at the start all lack a column, the file is refused.

ScoreRows = Callable[[list[EncodedRow]], list[Result]]


@dataclass
class Question:
    """A row of the input, as it was written, and what the model is to get of it."""

    row: Row
    shaped: list[Row]
    notes: list[str] = field(default_factory=list)


class Questions:
    """The input. It is read through once at the start, so that a fault of the whole file shows before any work."""

    def __init__(self, config: RunConfig) -> None:
        [self.source] = config.data.eval_sources.values()
        self.map = load_map(self.source, config.given)
        known = known_columns(load_task_class(config.task, config.given).roles, config)
        known.sort(key=lambda column: column != "text")  # So a .txt file is lines of text.
        self.rows = open_source(replace(self.source, map=None), config, known)
        self.count, self.columns = 0, dict[str, None]()
        self.digest = ""
        for row in self.rows:
            self.count += 1
            self.digest = digest([self.digest, row.hash])
            self.columns |= dict.fromkeys(row.data)
        if not self.count:
            raise UserError(f"{self.rows.label}: it has no rows.")
        for note in self.rows.notes:
            say(f"Note: {note}.")

    def __iter__(self) -> Iterator[Question]:
        return (Question(row, shaped) for row, shaped in shape_each(self.source, self.map, self.rows))

    def load_task(self, config: RunConfig) -> Task:
        """A row may call a role by its own name, where training had another column for it."""
        columns = {
            role: name for role, name in config.data.columns.items() if name in self.columns or role not in self.columns
        }
        task = load_trained_task(updated(config, {"data.columns": columns}))
        first = list(islice(self, _TRIED))
        problems = [encode(task, question)[1] or "" for question in first]
        if all(problem.startswith("no column") for problem in problems):
            raise UserError(f"{first[0].row.where}: {problems[0]}")
        return task


def load_trained_task(config: RunConfig) -> Task:
    """It takes all from the model, such as its labels, and nothing from the input."""
    task = load_task(config)
    check_threshold(task)
    task.study([RowSource("the input", lambda: iter(()), "", streamed=False)])
    task.fit_to_data(longest=0, token_passes=0)
    return task


def encode(task: Task, question: Question) -> tuple[list[Example], str | None]:
    """Its examples, or why it has none."""
    if len(question.shaped) != 1:
        return [], f"the map function gave {len(question.shaped)} rows for it, and a prediction needs one."
    row = replace(question.shaped[0], index=question.row.index, notes=list(question.shaped[0].notes))
    examples, problem = encode_row(task, row)
    question.notes = row.notes
    return examples, problem


def rows_at_once(accelerator: Accelerator, task: Task) -> int:
    """Enough to sort into full batches. An interruption loses no more than these."""
    on_a_cpu = 256 if "text" in task.produces else 1024
    return min(task.rows_at_once, on_a_cpu if accelerator.device.type == "cpu" else 2048) * accelerator.num_processes


def answer(task: Task, questions: list[Question], score_rows: ScoreRows) -> list[dict[str, Any]]:
    """The new columns of each row. Every rank must call this, in evaluation mode, and all get the same."""
    encoded = [encode(task, question) for question in questions]
    answers: list[dict[str, Any]] = [{"error": problem} for _, problem in encoded]
    rows = {index: mark_row(row, task, wants_text=True) for index, (row, _) in enumerate(encoded) if row}
    results = score_rows(list(rows.values())) if rows else []
    for index, record in zip(rows, to_records(task, list(rows.values()), results), strict=True):
        if not math.isfinite(record.loss):
            answers[index] = {"error": "the model's output is not finite."}
        elif record.prediction is None:
            answers[index] = {"error": "the row has nothing to predict from."}
        else:
            answers[index] = task.output(record, rows[index])
            if record.episode and record.episode.get("failed_calls"):
                questions[index].notes.append("a call of a tool failed, and `messages` has the error")
            if record.truncated:
                answers[index]["truncated"] = record.truncated
    return answers
