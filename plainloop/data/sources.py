"""A source of rows: files, or a saved or hub data set. Each can be read again and again."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from plainloop.config import Config, RunConfig, Source
from plainloop.console import say
from plainloop.data.arrow import open_dataset, read_dataset
from plainloop.data.documents import files_under, read_documents, sort_documents, unread
from plainloop.data.fields import kind_of_file
from plainloop.data.files import FORMATS, file_format, read_file
from plainloop.data.inputs import input_of
from plainloop.data.mapped import map_once, repeats
from plainloop.data.mixes import short_names
from plainloop.data.picture_folders import find_pictures, read_pictures, split_among
from plainloop.data.python_rows import open_python_rows
from plainloop.data.rows import Row, RowSource
from plainloop.data.shape import load_map, shape_each
from plainloop.data.split import Sides, split_sources
from plainloop.data.squad import questions_in
from plainloop.errors import UserError, brief
from plainloop.hashes import digest, hash_file

SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def open_sources(config: RunConfig, known_columns: list[str]) -> tuple[RowSource | None, dict[str, RowSource]]:
    """The training source and the named evaluation sources. Rows from Python take the place of the config's."""
    data, given = config.data, config.given
    if given.train_rows is not None:
        parts = [open_python_rows("train", given.train_rows)]
    else:
        parts = [open_source(source, config, known_columns, usual_split="train") for source in data.train_sources]
    sets = {}
    for name in data.eval_sources | given.eval_rows:
        if name in given.eval_rows:
            sets[name] = open_python_rows(name, given.eval_rows[name])
        else:
            sets[name] = open_source(data.eval_sources[name], config, known_columns)
    for source in [*parts, *sets.values()]:
        _check_map(source)
    if data.eval_fraction:
        if not parts or "heldout" in sets:
            raise UserError("data.eval_fraction needs data.train, and no other evaluation set named 'heldout'.")
        parts, sets["heldout"] = _hold_out(parts, config, known_columns)
    if not parts and not sets:
        raise UserError("There is no data. Set data.train, data.eval or both.")
    for name in sets:
        if not re.fullmatch(r"\w[\w .-]*", name):
            raise UserError(f"data.eval: '{name}' names a folder, so use only letters, digits, '_', '.' and '-'.")
    if not parts:
        return None, sets
    is_one_source = len(parts) == 1 and parts[0].weight == 1
    return parts[0] if is_one_source else mix(parts), sets


def _hold_out(parts: list[RowSource], config: RunConfig, known_columns: list[str]) -> tuple[list[RowSource], RowSource]:
    fraction, seed = config.data.eval_fraction, config.data.split_seed or 0
    sides = split_sources(parts, fraction, seed, lambda row: input_of(row, known_columns, config.data.columns))
    stored = config.earlier_run.get("data", {}).get("data.eval.heldout")
    if stored and stored != _held_out(sides).fingerprint:  # Some stored runs split by whole rows, or source by source.
        by_rows = split_sources(parts, fraction, seed, None)
        apart = [split_sources([part], fraction, seed, None)[0] for part in parts]
        if earlier := next((split for split in (by_rows, apart) if _held_out(split).fingerprint == stored), None):
            say("Note: this run keeps the split that it began with, in which an input may lie on both sides.")
            sides = earlier
    held = _held_out(sides)
    if sides[0][0].if_empty:
        message = f"data.eval_fraction: {fraction} holds out no row of {held.label}. Raise it, or use data.eval."
        held = replace(held, if_empty=message)
    return [train for train, _ in sides], held


def _held_out(sides: list[Sides]) -> RowSource:
    return sides[0][1] if len(sides) == 1 else replace(mix([held for _, held in sides]), parts=[])


def _check_map(source: RowSource) -> None:
    if source.map and source.streamed and not repeats(source.read):
        raise UserError(
            f"{source.map} gives other rows of {source.label} in each pass. It keeps state or has a random generator "
            "of its own, and a stream is read more than once. Turn data.streaming off: it then runs once."
        )


def open_source(source: Source, config: RunConfig, known_columns: list[str], usual_split: str = "") -> RowSource:
    path = Path(os.path.expanduser(source.path))
    function = load_map(source, config.given)
    saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    hub_name = not path.exists() and file_format(path) not in FORMATS + SPREADSHEETS
    hub_name = hub_name and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path))
    if source.revision and not hub_name:
        raise UserError(f"{source.path}: `revision` is for data sets on the hub. Remove it.")
    if source.media and not Path(source.media).expanduser().is_dir():
        raise UserError(f"{source.path}: its `media`, {source.media}, is no folder.")
    if source.documents:
        raw = _from_documents(source, path, config)
    elif saved or hub_name or (path.is_dir() and (source.name or source.split)):
        if source.header:
            raise UserError(f"{source.path}: `header` is for tables and CoNLL. To rename a column, use `columns`.")
        raw = _from_datasets(source, saved, config.data.streaming, usual_split)
    elif "image" in known_columns and "prompt" not in known_columns and (pictures := _pictures_in(path)):
        raw = _from_pictures(source, path, pictures, config.data.streaming)
    else:
        raw = _from_files(source, path, config, [*known_columns, *source.columns.values()])
    own = [source.columns, source.header, source.revision, source.map]
    fingerprint = digest([raw.fingerprint, own]) if any(own) else raw.fingerprint

    def read() -> Iterator[Row]:
        return chain.from_iterable(shaped for _, shaped in shape_each(source, function, raw.read()))

    shaped = replace(raw, read=read, fingerprint=fingerprint, weight=source.weight, map=source.map)
    if not (source.map and function) or raw.streamed:
        return shaped
    replay, mapped = map_once(read, source.map, function, [raw.label, fingerprint, source.media, known_columns])
    return replace(shaped, read=replay, mapped=mapped)


def _from_files(source: Source, path: Path, config: RunConfig, known_columns: list[str]) -> RowSource:
    if source.split or (source.name and file_format(path) != ".xlsx"):
        raise UserError(f"{source.path}: name and split are for hub and saved data sets. Remove them for a file.")
    files, encoding = _find_files(path), source.encoding or config.data.encoding

    def read() -> Iterator[Row]:
        for file in files:
            folder = str(file.absolute().parent)
            for row in read_file(file, encoding, known_columns, source.header, source.name, config.predicts):
                row.folder = folder
                yield from [row] if source.map else questions_in(row)

    label = f"{source.path} ({len(files)} files)" if len(files) > 1 else source.path
    try:
        fingerprint = digest([encoding, *map(hash_file, files), *filter(None, [source.name])])
    except OSError as error:
        raise UserError(f"{source.path}: cannot read the file ({brief(error)}).") from None
    notes = []
    if path.is_dir():
        others = sorted({file for file in files_under(path) if file.name[0] not in ".~"} - set(files))
        if {"image", "audio"} & set(known_columns):  # Its rows name those.
            others = [file for file in others if not kind_of_file(file.name)]
        why = "as only the data files at its top are. With `documents: true`, each file is one row of text"
        notes = unread(others, path, why)
    return RowSource(label, read, fingerprint, config.data.streaming, count=lambda: sum(1 for _ in read()), notes=notes)


def _pictures_in(path: Path) -> list[Path]:
    """Of a folder that has no table to list them."""
    has_table = path.is_dir() and any(file_format(f) in set(FORMATS) - {".txt"} for f in path.iterdir())
    return find_pictures(path) if path.is_dir() and not has_table else []


def _from_pictures(source: Source, path: Path, pictures: list[Path], streaming: bool) -> RowSource:
    if first := split_among(path, pictures):
        raise UserError(f"{source.path}: its folders are splits, and not classes. Name one, such as {path / first}.")
    others = sorted({file for file in files_under(path) if file.name[0] != "."} - set(pictures))
    notes = unread(others, path, "as they are no pictures")
    fingerprint = digest([[file.relative_to(path).as_posix(), file.stat().st_size] for file in pictures])
    read = partial(read_pictures, path, pictures)
    return RowSource(source.path, read, fingerprint, streaming, count=lambda: len(pictures), notes=notes)


def _from_documents(source: Source, path: Path, config: Config) -> RowSource:
    if source.name or source.split or source.header:
        raise UserError(f"{source.path}: name, split and header have no meaning for documents. Remove them.")
    encoding = source.encoding or config.data.encoding
    files = files_under(path) if path.is_dir() else _find_files(path)
    root = path if path.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
    try:
        files, notes = sort_documents(files, root, encoding)
        fingerprint = digest([encoding, *([file.relative_to(root).as_posix(), hash_file(file)] for file in files)])
    except OSError as error:
        raise UserError(f"{source.path}: cannot read a file ({brief(error)}).") from None
    if not files:
        raise UserError(". ".join([f"{source.path}: it has no documents", *notes]) + ".")
    read, label = partial(read_documents, files, root, encoding), f"{source.path} ({len(files)} files)"
    return RowSource(label, read, fingerprint, config.data.streaming, count=lambda: len(files), notes=notes)


def _find_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in path.iterdir() if file_format(file) in FORMATS + SPREADSHEETS]
        files = [file for file in files if not file.name.startswith((".", "~$"))]
    else:
        files = [Path(name) for name in glob.glob(str(path), recursive=True)]
    if not (files := sorted(file for file in files if file.is_file())):
        advice = f"Relative paths start from the working directory, {Path.cwd()}."
        if path.is_dir() and any(path.iterdir()):
            advice = f"To read each file under it as one row of text, write {{path: {path}, documents: true}}."
        raise UserError(f"{path}: no data file found. {advice}")
    return files


def _from_datasets(source: Source, saved: bool, streaming: bool, usual_split: str) -> RowSource:
    (data, size), path = open_dataset(source, saved, streaming, usual_split), Path(os.path.expanduser(source.path))
    folder = str(path.absolute()) if path.is_dir() else ""

    def read() -> Iterator[Row]:
        return (replace(row, folder=folder) for row in read_dataset(source.path, data))

    fingerprint = digest([source.name, source.split, getattr(data, "_fingerprint", source.path)])
    return RowSource(source.path, read, fingerprint, streaming, count=lambda: size)


def mix(parts: list[RowSource]) -> RowSource:
    """Several sources, one after another. Training takes them by their weights."""
    names = short_names([part.label for part in parts])
    parts = [replace(part, name_in_mix=name) for part, name in zip(parts, names, strict=True)]
    label, fingerprint = " + ".join(part.label for part in parts), digest([[p.fingerprint, p.weight] for p in parts])
    mapped = "".join(part.mapped for part in parts)
    return RowSource(
        label, lambda: chain.from_iterable(parts), fingerprint, parts[0].streamed, parts=parts, mapped=mapped
    )
