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
from imports import import_named
from loading.columns import Fields
from loading.encoder import Encoder
from loading.encoding import Summary, encode_rows
from loading.examples import Example
from loading.media import ROLES, paths_in
from loading.rows import digest
from loading.sources import RowSource, hash_file
from own_code import ROOT, changed_code, describe_code, describe_loaded, may_be_stale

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
            ignored = _never_encoding(task, source)
            facts = _read_facts(path, ignored) if _code_is_on_disk(task, source, ignored) else None
            facts = facts or _write(path, task, source, training, ignored)
            return datasets.Dataset.from_file(str(path.with_suffix(".arrow"))), Summary(**facts["summary"])
    except OSError as error:
        raise UserError(f"Cannot write the token cache ({brief(error)}). Point HF_DATASETS_CACHE elsewhere.") from None


def _map_of(source: RowSource) -> Any:
    return import_named(source.map, "map") if source.map else None


def _home_modules(task: Encoder, source: RowSource) -> list[Any]:
    """Where the task's classes and the source's `map` are defined."""
    names = [kind.__module__ for kind in type(task).__mro__ if kind is not object]
    if source.map:
        names += [source.map.rpartition(".")[0], getattr(_map_of(source), "__module__", None) or "functools"]
    return [sys.modules.get(name) for name in names]


def _never_encoding(task: Encoder, source: RowSource) -> set[str]:
    """An edit to the loop keeps the tokens, unless the task or the `map` is defined there too."""
    files = [getattr(module, "__file__", None) for module in _home_modules(task, source)]
    homes = [Path(file).resolve() for file in files if file]
    in_this_repository = {home.relative_to(ROOT).parts[0] for home in homes if home.is_relative_to(ROOT)}
    return {name for name in _NEVER_ENCODE if not {name, f"{name}.py"} & in_this_repository}


def _code_is_on_disk(task: Encoder, source: RowSource, ignored: set[str]) -> bool:
    """A notebook's is not, nor is that of a module which was edited after it was loaded."""
    in_files = all(hasattr(module, "__file__") for module in _home_modules(task, source))
    return in_files and not may_be_stale(describe_code(ignored))


def _read_facts(path: Path, ignored: set[str]) -> dict[str, Any] | None:
    """What is known of an entry, if it is whole and its code has not changed."""
    if not path.with_suffix(".json").exists():
        return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        facts, checksum = json.loads(path.with_suffix(".json").read_text())
        if checksum == digest(facts) and changed_code(facts["code"], describe_code(ignored)):
            return None
        if checksum == digest(facts) and facts["examples"] == hash_file(path.with_suffix(".arrow")):
            return facts
    say(f"The token cache {path.with_suffix('.arrow')} is damaged, so it is made again.")
    return None


def _write(path: Path, task: Encoder, source: RowSource, training: bool, ignored: set[str]) -> dict[str, Any]:
    summary, partial, code = Summary(), path.with_suffix(".partial"), describe_code(ignored)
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
        code = describe_code(ignored) | code  # With the modules that encoding itself imported.
        facts = {"summary": asdict(summary), "code": code, "examples": hash_file(partial)}
        partial.replace(path.with_suffix(".arrow"))
        if _code_is_on_disk(task, source, ignored):  # Otherwise these tokens serve this once.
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
    """Everything but the files of code that can change an example."""
    config = task.config
    options = [config.task, config.task_options, config.data.columns, config.data.too_long, config.data.bad_rows]
    media = ""
    for path in _media_files(task, source, training):
        media = digest([media, path, os.path.getsize(path), os.path.getmtime(path)])
    rows = [os.getcwd(), source.label, source.fingerprint, media, training or config.eval.group_by]
    libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2")]
    users_classes = [kind for kind in type(task).__mro__ if not kind.__module__.startswith("tasks.")]
    functions = [_map_of(source), *(vars(kind).get("encode") for kind in users_classes)]
    loaded = list(map(describe_loaded, functions))
    return digest([rows, options, task.fingerprint(), libraries, str(ROOT), str(type(task)), loaded])
