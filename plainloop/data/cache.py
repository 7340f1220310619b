"""The token cache. An entry serves only while the rows, the options and the code that made it are unchanged."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets.arrow_writer import ArrowWriter
from tqdm import tqdm

from plainloop.batch import Example
from plainloop.data.cache_files import open_entry
from plainloop.data.encoder import Encoder
from plainloop.data.encoding import Summary, encode_rows
from plainloop.data.fields import Fields
from plainloop.data.media import ROLES, paths_in
from plainloop.data.rows import Row, RowSource
from plainloop.hashes import digest, hash_file
from plainloop.privacy import without_credentials
from plainloop.validation import as_written

# A row that is split into several examples is stored with the first: `piece` says how far back that is.
COLUMNS = {"example": "large_string", "length": "int32", "content": "int64", "row": "large_string", "piece": "int32"}
_DEFAULTS = {key: value for key, value in vars(Example({}, 0, 0)).items() if key not in ("inputs", "length", "targets")}


def open_cache(task: Encoder, source: RowSource, training: bool) -> tuple[datasets.Dataset, Summary]:
    write = partial(_write, task, source, training)
    makers = [type(task), type(task).encode]
    file, facts = open_entry(_key(task, source, training), ".arrow", write, makers, named=[task.config.task])
    return datasets.Dataset.from_file(str(file)), Summary(**facts["summary"])


def _write(task: Encoder, source: RowSource, training: bool, file: Path) -> dict[str, Any]:
    summary = Summary()
    features = datasets.Features({name: datasets.Value(kind) for name, kind in COLUMNS.items()})
    encoded = iter(
        tqdm(encode_rows(task, source, training, summary, _store), f"Tokenizing {source.label}", delay=3, leave=False)
    )
    with ArrowWriter(features=features, path=str(file)) as writer:
        while batch := [(*stored[:2], content, *stored[2:]) for stored, content in islice(encoded, 1000)]:
            writer.write_table(pyarrow.table(list(zip(*batch, strict=True)), schema=features.arrow_schema))
        writer.finalize()
    for media in media_files(task, source, training):
        summary.media = digest([summary.media, hash_file(Path(media))])
    return {"summary": asdict(summary)}


def _store(examples: list[Example]) -> list[tuple[str, int, str, int]]:
    """The columns of a row's examples, but for `content`."""
    texts = [
        json.dumps({key: value for key, value in vars(e).items() if key != "row" and value != _DEFAULTS.get(key, ...)})
        for e in examples
    ]
    return [(texts[n], e.length, "" if n else json.dumps(e.row), n) for n, e in enumerate(examples)]


def media_files(task: Encoder, source: Iterable[Row], training: bool) -> Iterator[str]:
    """Encoding reports those that are missing."""
    for row in source if ROLES.keys() & set(task.roles) else ():
        paths = dict.fromkeys(paths_in(Fields(row, task.config.data.columns, training)))
        yield from (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))


def _key(task: Encoder, source: RowSource, training: bool) -> list[Any]:
    """Everything but the code that can change an example."""
    config = task.config
    own = without_credentials(as_written(task.options))
    options = [config.task, own, config.data.columns, config.data.too_long, config.data.bad_rows]
    media = ""
    for path in media_files(task, source, training):
        media = digest([media, path, os.path.getsize(path), os.path.getmtime(path)])
    rows = [source.label, source.fingerprint, source.mapped, media, training or config.eval.group_by]
    libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2")]
    return [rows, options, task.fingerprint(), libraries]
