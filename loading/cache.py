"""The token cache. An entry serves only while the rows, the options and the code that made it are unchanged."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock
from tqdm import tqdm

from console import say
from errors import UserError, brief
from loading.columns import Fields
from loading.encoder import Encoder
from loading.encoding import Summary, encode_rows
from loading.examples import Example
from loading.media import ROLES, paths_in
from loading.rows import digest
from loading.sources import RowSource, hash_file
from own_code import ROOT, changed_code, describe_code

# A row that is split into several examples is stored with the first: `piece` says how far back that is.
COLUMNS = {"example": "large_string", "length": "int32", "content": "int64", "row": "large_string", "piece": "int32"}
_DEFAULTS = {key: value for key, value in vars(Example({}, 0, 0)).items() if key not in ("inputs", "length", "targets")}
_NEVER_ENCODE = ("train", "eval_loop", "gather", "report", "reporting", "saving", "running", "benchmarks")


def open_cache(task: Encoder, source: RowSource, training: bool) -> tuple[datasets.Dataset, Summary]:
    """The first process to arrive tokenizes; the others wait on a file lock, which has no timeout to run into."""
    path = Path(datasets.config.HF_DATASETS_CACHE, "plainloop", _key(task, source, training))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            in_a_file = all(hasattr(sys.modules.get(kind.__module__), "__file__") for kind in type(task).__mro__[:-1])
            facts = (in_a_file and _read_facts(path)) or _write(path, task, source, training)  # A notebook's is not.
            return datasets.Dataset.from_file(str(path.with_suffix(".arrow"))), Summary(**facts["summary"])
    except OSError as error:
        raise UserError(f"Cannot write the token cache ({brief(error)}). Point HF_DATASETS_CACHE elsewhere.") from None


def _read_facts(path: Path) -> dict[str, Any] | None:
    """What is known of an entry, if it is whole and its code has not changed."""
    if not path.with_suffix(".json").exists():
        return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        facts, checksum = json.loads(path.with_suffix(".json").read_text())
        if checksum == digest(facts) and changed_code(facts["code"], describe_code(_NEVER_ENCODE)):
            return None
        if checksum == digest(facts) and facts["examples"] == hash_file(path.with_suffix(".arrow")):
            return facts
    say(f"The token cache {path.with_suffix('.arrow')} is damaged, so it is made again.")
    return None


def _write(path: Path, task: Encoder, source: RowSource, training: bool) -> dict[str, Any]:
    summary, partial, code = Summary(), path.with_suffix(".partial"), describe_code(_NEVER_ENCODE)
    features = datasets.Features({name: datasets.Value(kind) for name, kind in COLUMNS.items()})
    encoded = iter(
        tqdm(encode_rows(task, source, training, summary, _store), f"Tokenizing {source.label}", delay=3, leave=False)
    )
    path.with_suffix(".json").unlink(missing_ok=True)
    try:
        with ArrowWriter(features=features, path=str(partial)) as writer:
            while batch := [(*stored[:2], content, *stored[2:]) for stored, content in islice(encoded, 1000)]:
                writer.write_table(pyarrow.table(list(zip(*batch, strict=True)), schema=features.arrow_schema))
            writer.finalize()
        for file in _media_files(task, source, training):
            summary.media = digest([summary.media, hash_file(Path(file))])
        code = describe_code(_NEVER_ENCODE) | code  # With the modules that encoding itself imported.
        facts = {"summary": asdict(summary), "code": code, "examples": hash_file(partial)}
        partial.replace(path.with_suffix(".arrow"))
        partial.write_text(json.dumps([facts, digest(facts)]))
        partial.replace(path.with_suffix(".json"))
        return facts
    finally:
        partial.unlink(missing_ok=True)


def _store(examples: list[Example]) -> list[tuple[str, int, str, int]]:
    """The columns of a row's examples, but for `content`."""
    texts = [
        json.dumps({key: value for key, value in vars(e).items() if key != "row" and value != _DEFAULTS.get(key, ...)})
        for e in examples
    ]
    return [(texts[n], e.length, "" if n else json.dumps(e.row), n) for n, e in enumerate(examples)]


def _media_files(task: Encoder, source: RowSource, training: bool) -> Iterator[str]:
    """Encoding reports those that are missing."""
    for row in source if ROLES.keys() & set(task.roles) else ():
        paths = dict.fromkeys(paths_in(Fields(row, task.config.data.columns, training)))
        yield from (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))


def _key(task: Encoder, source: RowSource, training: bool) -> str:
    """Everything but our code and yours that can change an example."""
    config = task.config
    options = [config.task, config.task_options, config.data.columns, config.data.too_long, config.data.bad_rows]
    media = ""
    for path in _media_files(task, source, training):
        media = digest([media, path, os.path.getsize(path), os.path.getmtime(path)])
    rows = [os.getcwd(), source.label, source.fingerprint, media, training or config.eval.group_by]
    libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2")]
    return digest([rows, options, task.fingerprint(), libraries, str(ROOT), str(type(task))])
