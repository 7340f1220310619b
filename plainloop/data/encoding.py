"""Rows to examples: apply data.too_long, count every row that is left out, and collect bad rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from plainloop.batch import Example
from plainloop.console import lost_rows
from plainloop.data.choices import read_references
from plainloop.data.conversations import ends_in_a_question
from plainloop.data.encoder import Encoder, known_columns
from plainloop.data.fields import EMPTY_PROMPT, HAS_A_ZERO, IS_ONE_PAST_THE_END, Fields, check_group_count, group_of
from plainloop.data.inputs import input_of
from plainloop.data.parallel import in_parallel
from plainloop.data.rows import Row, RowSource
from plainloop.data.unused import note_unused
from plainloop.errors import UserError

MAX_PROBLEMS = 8  # Bad rows listed together.
LOOK_AHEAD = 10_000  # Rows read after the first bad one in search of more.


@dataclass
class Summary:
    """What one pass over a set found."""

    rows: int = 0
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    unlabelled: int = 0
    prompts: int = 0  # Rows that text can be generated for.
    lost: dict[str, int] = field(default_factory=lambda: {"dropped": 0, "truncated": 0, "no_target": 0, "bad": 0})
    first_lost: dict[str, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    groups: dict[str, list[str | None]] = field(default_factory=dict)
    notes: dict[str, list[Any]] = field(default_factory=dict)  # For each text, the number of rows and the first.
    questions: int = 0  # Rows with choices.
    bad_rows: list[list[str]] = field(default_factory=list)  # Those that were skipped: where, and why.
    used: list[str] = field(default_factory=list)  # In an evaluation set, the columns that encoding read.
    media: str = ""  # A digest of the pictures and clips that the rows name, by content. Empty for a stream.
    too_long: str = ""  # Why the first row that was too long was.
    longest_answer: int = 0  # In tokens.

    def lose(self, kind: str, row: Row) -> None:
        self.lost[kind] += 1
        self.first_lost.setdefault(kind, row.where)


@dataclass
class _Outcome:
    """What became of one row. It depends on no other, so any process can make it."""

    examples: list[Any] = field(default_factory=list)
    content: int = 0  # A hash of the row's input, which finds evaluation rows in the training data.
    counts: tuple[int, int, int, bool] = (0, 0, 0, False)  # Tokens, targets, prompts, and whether it is unlabelled.
    groups: list[dict[str, str | None]] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: str | None = None
    too_long: str | None = None
    signs: set[str] = field(default_factory=set)
    is_question: bool = False
    longest_answer: int = 0
    used: list[str] = field(default_factory=list)


def encode_rows(
    task: Encoder,
    source: RowSource,
    training: bool,
    summary: Summary,
    store: Callable[[list[Example]], Any] | None = None,
) -> Iterator[tuple[Any, int]]:
    """Each example, with a hash of its row's input.

    With `store`, rows are encoded on every core, and each row's examples are replaced by what it makes of them.
    """
    encode, skips = partial(_encode_row, task, training, store), task.config.data.bad_rows == "skip"
    problems: dict[str, list[str]] = defaultdict(list)
    rows_left = LOOK_AHEAD
    signs: dict[str, str] = {}  # Each with the first row that gave it.
    for row, outcome in in_parallel(encode, source) if store else ((row, encode(row)) for row in source):
        _count(row, outcome, summary)
        signs = dict.fromkeys(outcome.signs, row.where) | signs
        if outcome.problem and skips:
            summary.lose("bad", row)
            summary.bad_rows.append([row.where, outcome.problem])
        elif outcome.problem:
            problems[outcome.problem].append(row.where)
        if not problems:
            yield from ((example, outcome.content) for example in outcome.examples)
        elif sum(map(len, problems.values())) >= MAX_PROBLEMS or not (rows_left := rows_left - 1):
            break
        if summary.lost["bad"] == summary.rows == LOOK_AHEAD:  # That is not a few bad rows, but a wrong key.
            break
        if source.streamed and summary.rows % 1000 == 0:  # A stream may never end.
            _check_numbering(signs)
            _check_losses(task, source, summary)
    _check_numbering(signs)
    for where, problem in summary.bad_rows[:MAX_PROBLEMS] if summary.lost["bad"] == summary.rows else []:
        problems[problem].append(where)
    if problems:
        lines = [f"{_list_lines(lines)}: {problem}" for problem, lines in problems.items()]
        are_few = not skips and sum(map(len, problems.values())) < summary.rows
        if are_few:
            lines[-1] += " To leave such rows out, set data.bad_rows: skip."
        raise UserError("\n".join(lines))
    _check_losses(task, source, summary)
    if not summary.examples:
        cause = f"no row is left ({lost_rows(summary.lost)})" if summary.rows else "it has no rows"
        advice = _on_length(task, summary) if summary.too_long else "Check model.max_length, and that rows have answers"
        raise UserError(f"{source.label}: {cause}. {advice}.")


def encode_row(task: Encoder, row: Row) -> tuple[list[Example], str | None]:
    """One row as evaluation would get it, or why it would be left out."""
    outcome = _Outcome()
    try:
        examples = [] if row.problem else _examples_of(task, row, False, outcome)
    except UserError as error:
        return [], str(error)
    if outcome.too_long and not examples:
        return [], f"{outcome.too_long}. Shorten it{_or_raise(outcome.too_long)} or set data.too_long: truncate."
    return examples, row.problem or (None if examples else "the row has nothing to predict from.")


def _encode_row(task: Encoder, training: bool, store: Callable[[list[Example]], Any] | None, row: Row) -> _Outcome:
    outcome = _Outcome(problem=row.problem)
    try:
        examples = [] if row.problem else _examples_of(task, row, training, outcome)
    except UserError as error:
        return _Outcome(problem=str(error), signs=outcome.signs)
    outcome.examples, outcome.notes = store(examples) if store else examples, row.notes
    asked = input_of(row, known_columns(task.roles, task.config), task.config.data.columns)
    outcome.content = int(asked, 16) >> 1  # Fits a signed 64-bit column.
    outcome.is_question = any("question" in example.inputs and "others" in example.inputs for example in examples)
    outcome.longest_answer = max((example.answer_tokens for example in examples), default=0)
    outcome.groups = [example.group for example in examples if example.group]
    outcome.counts = (
        sum(example.length for example in examples),
        sum(example.targets for example in examples),
        sum(example.prompt is not None for example in examples),
        bool(examples) and not any(example.labelled for example in examples),
    )
    return outcome


def _examples_of(task: Encoder, row: Row, training: bool, outcome: _Outcome) -> list[Example]:
    config, lost = task.config, outcome.lost
    rolls_out = hasattr(task, "rollout")
    fields = Fields(row, config.data.columns, training, rolls_out, config.predicts)
    outcome.signs = fields.signs
    references = read_references(fields) if task.answer_role and not config.predicts else None
    if references and task.answer_role and _asks_without_answer(fields, task.answer_role):
        fields.columns[task.answer_role] = f"{fields.column('references')}.0"
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        examples = task.encode(fields)  # A stream's rows are encoded in the middle of an evaluation.
    note_unused(fields, [*config.eval.group_by, *config.eval.keep_columns])
    outcome.used = [] if training else sorted(fields.read)
    if too_long := next((example.too_long for example in examples if example.too_long), None):
        outcome.too_long = too_long
        if config.data.too_long == "error":
            raise UserError(f"{too_long}. Shorten it{_or_raise(too_long)} or set data.too_long to drop or truncate.")
        lost.append("truncated" if config.data.too_long == "truncate" else "dropped")
        if config.data.too_long != "truncate":
            return []
    is_asked = not fields.is_only_trained and any(e.chat or e.has_no_loss or not e.labelled for e in examples)
    if not is_asked and not any(example.targets for example in examples):
        if not fields.serves_other_rows:
            lost.append("no_target")
        return []
    if training and rolls_out and examples[-1].prompt:  # A row is one prompt, whatever its earlier turns.
        examples = examples[-1:]
    examples = [example for example in examples if example.targets or not fields.is_only_trained]
    for example in examples:
        example.index, example.where, example.row = row.index, row.where, row.data
        if training:
            example.group = {}
        if fields.is_only_trained:
            example.reference, example.prompt = None, None
    last = examples[-1]  # The last piece carries the row's hash, group and references.
    if not training:
        last.hash, last.group = row.hash, group_of(row.data, config.eval.group_by) | last.group
    if references and not fields.is_only_trained:
        last.reference = references[0] if last.reference is None else last.reference
        last.references = references if last.reference in references else [last.reference, *references]
    return examples


def _or_raise(too_long: str) -> str:
    return ", raise the limit," if "model.max_length" in too_long else ","


def _asks_without_answer(fields: Fields, answer_role: str) -> bool:
    if fields.has(answer_role) or fields.has("output"):
        return False
    if any(map(fields.has, ("messages", "conversations"))):
        return ends_in_a_question(fields)
    return any(map(fields.has, ("prompt", "instruction", "source", "audio")))


def _count(row: Row, outcome: _Outcome, summary: Summary) -> None:
    tokens, targets, prompts, unlabelled = outcome.counts
    summary.rows += 1
    summary.too_long = summary.too_long or outcome.too_long or ""
    summary.examples += len(outcome.examples)
    summary.tokens += tokens
    summary.targets += targets
    summary.prompts += prompts
    summary.unlabelled += unlabelled
    summary.longest_answer = max(summary.longest_answer, outcome.longest_answer)
    summary.questions += outcome.is_question
    if len(summary.columns) < 1000:
        summary.columns += [column for column in row.data if column not in summary.columns]
    summary.used += [column for column in outcome.used if column not in summary.used]
    for kind in outcome.lost:
        summary.lose(kind, row)
    for note in outcome.notes:
        summary.notes.setdefault(note, [0, row.where])[0] += 1
    for group in outcome.groups:
        for column, value in group.items():
            if value not in (values := summary.groups.setdefault(column, [])):
                values.append(value)
                check_group_count(column, len(values))


def _check_losses(task: Encoder, source: RowSource, summary: Summary) -> None:
    if summary.notes.get(EMPTY_PROMPT, [-1])[0] == summary.rows:
        raise UserError(f"{source.label}: every prompt is empty. Check the file, and data.columns.")
    if task.config.data.too_long is None and summary.lost["dropped"] > summary.rows / 10:
        raise UserError(
            f"{source.label}: {summary.lost['dropped']} of {summary.rows} rows are too long (first: "
            f"{summary.first_lost['dropped']}), which is over a tenth. {_on_length(task, summary)}, "
            "or accept the loss by setting data.too_long to drop or truncate."
        )


def _on_length(task: Encoder, summary: Summary) -> str:
    if "of audio" in summary.too_long:
        return f"The first is {summary.too_long}. Cut it, or give a row for each part, with `offset` and `duration`"
    return f"Raise model.max_length (now {task.max_length})"


def _check_numbering(signs: dict[str, str]) -> None:
    """Leaving such rows out would keep all the others, each with the wrong label."""
    if IS_ONE_PAST_THE_END in signs and HAS_A_ZERO not in signs:
        raise UserError(
            f"{signs[IS_ONE_PAST_THE_END]}: the label is one too high, and no row has the label 0, so the file's "
            "labels seem to count from 1. Here they count from 0. Subtract 1 from each, with the source's `map`."
        )


def _list_lines(lines: list[str]) -> str:
    """'a.csv, line 2' and 'a.csv, line 5' become 'a.csv, line 2, line 5'."""
    file = lines[0].rpartition(", ")[0] + ", "
    return ", ".join([lines[0], *(line.removeprefix(file) for line in lines[1:])])
