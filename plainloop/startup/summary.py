"""What a run prints about its data before the model loads."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

import numpy as np

from plainloop.console import counted, printable, say, table
from plainloop.data.fields import BLANK_TARGET
from plainloop.data.sets import STREAM_PREVIEW, ExampleSet
from plainloop.errors import first_few
from plainloop.tasks.base import Task


def describe(task: Task, train_set: ExampleSet | None, eval_sets: dict[str, ExampleSet], total_steps: int) -> None:
    mixed = getattr(train_set, "parts", [])
    train_parts = mixed or list(filter(None, [train_set]))
    header = "set rows tokens targets p50 p90 p99 max dropped truncated no_target bad in_train"
    rows: list[list[object]] = [list(header.split())]
    rows += [[*_figures(data), "-"] for data in train_parts]
    rows += [[*_figures(data), rows_in_train(data, train_set) if train_set else "-"] for data in eval_sets.values()]
    notes = [note for data in [*train_parts, *eval_sets.values()] for note in _notes(task, data)]
    say("\n".join([table(rows), *dict.fromkeys(notes)]))

    if mixed:
        say("\n" + _shares(mixed, getattr(train_set, "sizes", [part.summary.rows for part in mixed])))
    if labels := getattr(task, "labels", None):
        say("\n" + printable(f"{len(labels)} classes: {first_few(list(map(str, labels)), 30)}"))
    for data in train_parts or list(eval_sets.values())[:1]:
        say("\n" + _first_example(task, data, shows_prompt=train_set is not None and hasattr(task, "rollout")))
    if train_set:
        say(f"\n{counted(total_steps, 'step')} of {counted(task.config.train.batch_size, 'example')}.")
    else:
        say("\nEvaluation only.")


def rows_in_train(data: ExampleSet, train_set: ExampleSet) -> int:
    return int(np.isin(data.contents(), train_set.contents()).sum())


def _figures(data: ExampleSet) -> list[object]:
    summary = data.summary
    lengths = [int(length) for length in np.percentile(data.lengths, [50, 90, 99, 100])]
    return [data.name, summary.rows, summary.tokens, summary.targets, *lengths, *summary.lost.values()]


def _notes(task: Task, data: ExampleSet) -> Iterator[str]:
    summary = data.summary
    for kind, where in summary.first_lost.items():
        yield f"{data.name}: first {kind}: {where}"
    for note, (count, where) in summary.notes.items():
        if note != BLANK_TARGET or count == summary.rows:
            yield printable(f"Note: {data.name}, {counted(count, 'row')} (first: {where}): {note}.")
    for note in data.source.notes:
        yield printable(f"Note: {note}.")
    if summary.unlabelled and not hasattr(task, "rollout"):
        yield (
            f"{data.name}: predictions only for {counted(summary.unlabelled, 'row')} with no target. If there "
            f"should be one, name its column in data.columns (found: {', '.join(summary.columns)})."
        )
    if data.source.streamed:
        yield f"{data.name}: a stream. These figures are for its first {STREAM_PREVIEW} examples at most."


def _first_example(task: Task, data: ExampleSet, shows_prompt: bool) -> str:
    _, first_row = next(groupby(islice(data, 4), key=lambda example: example.index))
    pieces = list(first_row)
    last = pieces[-1]
    title = f"The first example of {data.name}, with its targets in [[ ]]"
    if shows_prompt and last.prompt:
        title = f"The first prompt of {data.name}"
        pieces = [replace(last, inputs=last.inputs | {"input_ids": last.prompt, "spans": []})]
    shown = "\n\n".join(map(task.show, pieces))
    if shows_prompt and last.reference is not None:
        shown += f"\nIts answer: {last.reference}"
    if len(shown) > 1200:
        shown = f"{shown[:600]} ... {shown[-600:]}"
    return "\n".join([f"{title}:", *map(printable, shown.split("\n"))])


def _shares(parts: list[ExampleSet], sizes: list[int]) -> str:
    """Each source's share of an epoch. For a stream it is judged by the first rows."""
    counts = np.array([[part.summary.examples, part.summary.targets] for part in parts], dtype=float)
    counts *= [[part.source.weight * size / part.summary.rows] for part, size in zip(parts, sizes, strict=True)]
    shares = [[f"{share:.1%}" for share in pair] for pair in counts / counts.sum(0).clip(min=1e-9)]
    rows = [[part.name, f"{part.source.weight:g}", *pair] for part, pair in zip(parts, shares, strict=True)]
    return table([["mix", "weight", "of the rows", "of the targets"], *rows])
