"""A set of examples: tokenized once into a memory-mapped cache, or streamed."""

import inspect
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock
from tqdm import tqdm

from errors import UserError, brief
from loading.audio import find_clip
from loading.columns import Fields
from loading.encoding import Summary, encode_rows
from loading.examples import Example
from loading.rows import digest
from loading.sources import PythonRows, RowSource, hash_file, open_sources
from tasks.base import Task

STREAM_PREVIEW = 1000  # Examples of a stream that are checked before the run.
COLUMNS = {"example": "large_string", "length": "int32", "content": "int64"}


class StoredSet:
    """The first process to arrive tokenizes; the others wait on a file lock, which has no timeout to run into."""

    def __init__(self, name: str, task: Task, source: RowSource, training: bool) -> None:
        self.name, self.source = name, source
        path = Path(datasets.config.HF_DATASETS_CACHE, "plainloop", _cache_key(task, source, training))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not (path.with_suffix(".json").exists() and path.with_suffix(".arrow").exists()):
                    _write_cache(path, task, source, training)
        except OSError as error:
            raise UserError(
                f"Cannot write the token cache ({brief(error)}). Point HF_DATASETS_CACHE elsewhere."
            ) from None
        self.summary = Summary(**json.loads(path.with_suffix(".json").read_text()))
        self.table = datasets.Dataset.from_file(str(path.with_suffix(".arrow")))
        self.lengths: np.ndarray = self.table.data["length"].to_numpy()

    def contents(self) -> np.ndarray:
        return self.table.data["content"].to_numpy()

    def take(self, positions: list[int]) -> list[Example]:
        return [Example(**json.loads(text)) for text in self.table[positions]["example"]]

    def longest(self, count: int) -> list[Example]:
        return self.take(np.argsort(self.lengths)[-count:].tolist())

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), 256):
            yield from self.take(list(range(start, min(start + 256, len(self)))))


class StreamedSet:
    """Every process reads the whole stream, so all agree on its rows without talking."""

    def __init__(self, name: str, task: Task, source: RowSource, training: bool) -> None:
        self.name, self.source, self.task, self.training = name, source, task, training
        self.summary = Summary()
        preview = list(islice(encode_rows(task, source, training, self.summary), STREAM_PREVIEW))
        self.preview = [example for example, _ in preview]
        self.lengths = np.array([example.length for example in self.preview])
        self._contents = np.array([content for _, content in preview])

    def contents(self) -> np.ndarray:
        return self._contents

    def longest(self, count: int) -> list[Example]:
        return sorted(self.preview, key=lambda example: example.length)[-count:]

    def __iter__(self) -> Iterator[Example]:
        summary = Summary()
        for example, _ in encode_rows(self.task, self.source, self.training, summary):
            if summary.rows >= self.summary.rows:  # Keep the pass that has seen the most.
                self.summary = summary
            yield example


ExampleSet = StoredSet | StreamedSet


def load_sets(
    task: Task, train_rows: PythonRows | None = None, eval_rows: dict[str, PythonRows] | None = None
) -> tuple[ExampleSet | None, dict[str, ExampleSet]]:
    """The training set and the named evaluation sets. The problems of all sets are reported together."""
    train, evals = open_sources(task.config, task.known_columns(), train_rows, eval_rows)
    sources = [("train", train, True)] if train else []
    sources += [(name, source, False) for name, source in evals.items()]
    task.study([source for _, source, _ in sources])
    sets: list[ExampleSet] = []
    problems = []
    for name, source, training in sources:
        try:
            sets.append((StreamedSet if source.streamed else StoredSet)(name, task, source, training))
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return sets.pop(0) if train else None, {data.name: data for data in sets}


def _write_cache(path: Path, task: Task, source: RowSource, training: bool) -> None:
    summary, partial = Summary(), path.with_suffix(".partial")
    features = datasets.Features({name: datasets.Value(kind) for name, kind in COLUMNS.items()})
    encoded = encode_rows(task, source, training, summary)
    try:
        with ArrowWriter(features=features, path=str(partial)) as writer:
            for example, content in tqdm(encoded, f"Tokenizing {source.label}", delay=3, leave=False):
                writer.write({"example": json.dumps(vars(example)), "length": example.length, "content": content})
            writer.finalize()
        partial.replace(path.with_suffix(".arrow"))
        partial.write_text(json.dumps(asdict(summary)))
        partial.replace(path.with_suffix(".json"))
    finally:
        partial.unlink(missing_ok=True)


def _cache_key(task: Task, source: RowSource, training: bool) -> str:
    """Everything that can change an example: the rows, their audio, the options, the tokenizer and the code."""
    root, config = Path(__file__).parent.parent, task.config
    code = {file for folder in ("tasks", "modeling", "loading") for file in (root / folder).glob("*.py")}
    code |= {Path(inspect.getfile(kind)) for kind in type(task).__mro__[:-1]}
    options = [config.task, config.data.columns, config.data.too_long, training or config.eval.group_by]
    media = ""
    for row in source if "audio" in task.roles else ():
        with suppress(UserError, OSError):  # Encoding reports these.
            if isinstance(clip := find_clip(Fields(row, config.data.columns, training)), str):
                media = digest([media, clip, os.path.getsize(clip), os.path.getmtime(clip)])
    rows = [os.getcwd(), source.label, source.fingerprint, media]
    return digest([rows, options, task.fingerprint(), sorted(map(hash_file, code))])
