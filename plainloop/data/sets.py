"""A set of examples: tokenized once into a memory-mapped cache, or streamed."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from plainloop.batch import Example
from plainloop.data.cache import media_files, open_cache
from plainloop.data.encoder import Encoder, known_columns
from plainloop.data.encoding import Summary, encode_rows
from plainloop.data.mixes import interleave, mixed_order, times_seen
from plainloop.data.python_rows import PythonRows
from plainloop.data.rows import Row, RowSource
from plainloop.data.sources import open_sources
from plainloop.data.workload import token_passes
from plainloop.errors import UserError
from plainloop.hashes import digest, hash_file

STREAM_PREVIEW = 1000  # Examples of a stream that are checked before the run.


class StoredSet:
    def __init__(self, name: str, task: Encoder, source: RowSource, training: bool) -> None:
        self.name, self.source = name, source
        self.table, self.summary = open_cache(task, source, training)
        self.lengths: np.ndarray = self.table.data["length"].to_numpy()

    def contents(self) -> np.ndarray:
        """A hash of each row's input."""
        return self.table.data["content"].to_numpy()[self.table.data["piece"].to_numpy() == 0]

    def take(self, positions: list[int]) -> list[Example]:
        taken = self.table[positions]
        firsts = [position - piece for position, piece in zip(positions, taken["piece"], strict=True)]
        rows = {first: json.loads(self.table.data["row"][first].as_py()) for first in set(firsts)}
        stored = [json.loads(text) | {"source": self.source.name_in_mix} for text in taken["example"]]
        return [Example(**values, row=rows[first]) for values, first in zip(stored, firsts, strict=True)]

    def epoch_size(self) -> int:
        return len(self)

    def order(self, seed: int, epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(self))

    def longest(self, count: int) -> list[Example]:
        return self.take(np.argsort(self.lengths)[-count:].tolist())

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), 256):
            yield from self.take(list(range(start, min(start + 256, len(self)))))


class StreamedSet:
    """Every process reads the whole stream, so all agree on its rows without talking."""

    def __init__(self, name: str, task: Encoder, source: RowSource, training: bool) -> None:
        self.name, self.source, self.task, self.training = name, source, task, training
        self.summary = Summary()
        self.read = (0, "")  # The most rows that a pass has made examples of, and their digest. The end counts as one.
        preview = list(islice(encode_rows(task, source, training, self.summary), STREAM_PREVIEW))
        self.preview = [example for example, _ in preview]
        self.lengths = np.array([example.length for example in self.preview])
        self._contents = np.array(list({example.index: content for example, content in preview}.values()))

    def contents(self) -> np.ndarray:
        return self._contents

    def longest(self, count: int) -> list[Example]:
        return sorted(self.preview, key=lambda example: example.length)[-count:]

    def epoch(self, seed: int, number: int) -> Iterator[Example]:
        return iter(self)

    def __iter__(self) -> Iterator[Example]:
        summary, read = Summary(), self.read

        def rows() -> Iterator[Row]:
            nonlocal read
            for row, read in self._digests():  # noqa: B007
                if row:
                    yield row

        for example, _ in encode_rows(self.task, replace(self.source, read=rows), self.training, summary):
            self.read = max(self.read, read)
            if summary.rows >= self.summary.rows:  # Keep the pass that has seen the most.
                self.summary = summary
            example.source = self.source.name_in_mix
            yield example
        self.read = max(self.read, read)

    def starts_with(self, count: int, so_far: str) -> bool:
        return not count or any(read == (count, so_far) for _, read in islice(self._digests(), count))

    def _digests(self) -> Iterator[tuple[Row | None, tuple[int, str]]]:
        """Each row, and None for the end, with a digest of all so far."""
        so_far = ""
        for count, row in enumerate(chain(self.source.read(), [None]), 1):
            media = [hash_file(Path(file)) for file in media_files(self.task, [row] if row else [], self.training)]
            so_far = digest([so_far, row and row.hash, media])
            yield row, (count, so_far)


class StoredMix(StoredSet):
    def __init__(self, source: RowSource, parts: list[Any]) -> None:
        self.name, self.source, self.parts, self.summary = "train", source, parts, _total(parts)
        self.lengths = np.concatenate([part.lengths for part in parts])
        self._sizes, self._weights = [len(part) for part in parts], [part.source.weight for part in parts]

    def contents(self) -> np.ndarray:
        return np.concatenate([part.contents() for part in self.parts])

    def take(self, positions: list[int]) -> list[Example]:
        starts, taken = np.cumsum([0, *self._sizes]).tolist(), dict[int, Example]()
        for part, start in zip(self.parts, starts, strict=False):
            own = [position for position in positions if start <= position < start + len(part)]
            taken |= dict(zip(own, part.take([n - start for n in own]), strict=True))
        return [replace(taken[position]) for position in positions]

    def epoch_size(self) -> int:
        return sum(map(times_seen, self._sizes, self._weights))

    def order(self, seed: int, epoch: int) -> np.ndarray:
        return mixed_order(self._sizes, self._weights, seed, epoch)


class StreamedMix(StreamedSet):
    def __init__(self, source: RowSource, parts: list[Any]) -> None:
        self.name, self.source, self.parts = "train", source, parts
        self.preview = [example for part in parts for example in part.preview]
        self.lengths = np.concatenate([part.lengths for part in parts])
        self._contents = np.concatenate([part.contents() for part in parts])
        counts = [part.source.count() for part in parts]
        self.sizes = [count if all(counts) else 1 for count in counts]

    @property
    def summary(self) -> Summary:  # type: ignore[override]
        return _total(self.parts)

    def epoch(self, seed: int, number: int) -> Iterator[Example]:
        return interleave(self.parts, self.sizes, [part.source.weight for part in self.parts], seed, number)

    def __iter__(self) -> Iterator[Example]:
        return chain.from_iterable(self.parts)


def _total(parts: list[Any]) -> Summary:
    summaries, total = [part.summary for part in parts], Summary()
    for key in ("rows", "examples", "tokens", "targets"):
        setattr(total, key, sum(getattr(summary, key) for summary in summaries))
    total.lost = {kind: sum(summary.lost[kind] for summary in summaries) for kind in total.lost}
    total.bad_rows = [row for summary in summaries for row in summary.bad_rows]
    total.media = "".join(summary.media for summary in summaries)
    return total


ExampleSet = StoredSet | StreamedSet


def load_sets(
    task: Encoder, train_rows: PythonRows | None = None, eval_rows: dict[str, PythonRows] | None = None
) -> tuple[ExampleSet | None, dict[str, ExampleSet]]:
    """The training set and the named evaluation sets. The problems of all sets are reported together."""
    config = task.config
    if train_rows is not None or eval_rows:
        config = replace(config, given=replace(config.given, train_rows=train_rows, eval_rows=eval_rows or {}))
    train, evals = open_sources(config, known_columns(task.roles, config))
    task.study([*filter(None, [train]), *evals.values()])
    problems = []

    def load(name: str, source: RowSource, training: bool) -> Any:
        kind = StreamedSet if source.streamed else StoredSet
        try:
            return kind(name, task, source, training)
        except UserError as error:
            problems.append(str(error))

    train_sources = (train.parts or [train]) if train else []
    parts = [load(source.name_in_mix or "train", source, training=True) for source in train_sources]
    eval_sets = {name: load(name, source, training=False) for name, source in evals.items()}
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    trained, evaluated = ([data.summary for data in sets] for sets in (parts, eval_sets.values()))
    longest_answer = max((summary.longest_answer for summary in trained + evaluated), default=0)
    task.fit_to_data(longest_answer, token_passes(config, trained, evaluated, hasattr(task, "rollout")))
    if train is None:
        return None, eval_sets
    if not train.parts:
        return parts[0], eval_sets
    mix = StreamedMix if train.streamed else StoredMix
    return mix(train, parts), eval_sets
