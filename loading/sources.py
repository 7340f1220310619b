"""A source of rows: files, a saved or hub data set, or an iterable from Python. Each can be read again and again."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from config import Config, Source
from errors import UserError, brief
from loading.files import FORMATS, file_format, read_file
from loading.rows import Row, digest, make_row

PythonRows = Iterable[dict[str, Any]] | Callable[[], Iterable[dict[str, Any]]]
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


@dataclass
class RowSource:
    label: str
    read: Callable[[], Iterator[Row]]
    fingerprint: str  # Changes when the content does.
    streamed: bool
    keep: Callable[[Row], bool] | None = None

    def __iter__(self) -> Iterator[Row]:
        for index, row in enumerate(self.read()):
            row.index = index
            if row.problem or self.keep is None or self.keep(row):
                yield row


def open_sources(
    config: Config,
    known_columns: list[str],
    train_rows: PythonRows | None = None,
    eval_rows: dict[str, PythonRows] | None = None,
) -> tuple[RowSource | None, dict[str, RowSource]]:
    """The training source and the named evaluation sources. Rows from Python take the place of the config's."""
    data, eval_rows = config.data, eval_rows or {}
    train = None
    if train_rows is not None:
        train = from_python("train", train_rows)
    elif data.train is not None:
        train = open_source(data.train, config, known_columns, usual_split="train")
    sets = {
        name: from_python(name, eval_rows[name]) if name in eval_rows else open_source(source, config, known_columns)
        for name, source in (data.eval_sources | dict.fromkeys(eval_rows, "")).items()
    }
    if data.eval_fraction:
        if train is None or "heldout" in sets:
            raise UserError("data.eval_fraction needs data.train, and no other evaluation set named 'heldout'.")
        train, sets["heldout"] = split_off(train, data.eval_fraction, config.seed)
    if train is None and not sets:
        raise UserError("There is no data. Set data.train, data.eval or both.")
    for name in sets:
        if not re.fullmatch(r"\w[\w .-]*", name):
            raise UserError(f"data.eval: '{name}' names a folder, so use only letters, digits, '_', '.' and '-'.")
    return train, sets


def open_source(source: str | Source, config: Config, known_columns: list[str], usual_split: str = "") -> RowSource:
    source = Source(source) if isinstance(source, str) else source
    path = Path(source.path).expanduser()
    saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    hub_name = not path.exists() and file_format(path) not in FORMATS + SPREADSHEETS
    hub_name = hub_name and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path))
    if saved or hub_name or (path.is_dir() and (source.name or source.split)):
        return _from_datasets(source, saved, config.data.streaming, usual_split)
    if source.name or source.split:
        raise UserError(f"{source.path}: name and split are for hub and saved data sets. Remove them for a file.")
    files, encoding = _find_files(path), source.encoding or config.data.encoding

    def read() -> Iterator[Row]:
        for file in files:
            folder = str(file.absolute().parent)
            for row in read_file(file, encoding, known_columns):
                row.folder = folder
                yield row

    label = source.path + (f" ({len(files)} files)" if len(files) > 1 else "")
    try:
        return RowSource(label, read, digest([encoding, *map(hash_file, files)]), config.data.streaming)
    except OSError as error:
        raise UserError(f"{source.path}: cannot read the file ({brief(error)}).") from None


def hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def _find_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in path.iterdir() if file_format(file) in FORMATS + SPREADSHEETS]
        files = [file for file in files if not file.name.startswith((".", "~$"))]
    else:
        files = [Path(name) for name in glob.glob(str(path), recursive=True)]
    if not (files := sorted(file for file in files if file.is_file())):
        raise UserError(f"{path}: no data file found. Relative paths start from the working directory, {Path.cwd()}.")
    return files


def _from_datasets(source: Source, saved: bool, streaming: bool, usual_split: str) -> RowSource:
    import datasets

    split, start, stop = _parse_split(source.split or "")
    path = str(Path(source.path).expanduser())
    try:
        data = datasets.load_from_disk(path) if saved else datasets.load_dataset(path, source.name, streaming=streaming)
    except Exception as error:  # The hub client has many kinds; to the user they are one.
        raise UserError(
            f"{source.path}: not a file here, and it did not load as a data set ({brief(error)}). "
            "Check the path or name, the network and, for a gated set, `hf auth login`."
        ) from None
    if isinstance(data, dict):
        split = split or (next(iter(data)) if len(data) == 1 else usual_split)
        if split not in data:
            example = f"{{path: {source.path}, split: {list(data)[-1]}}}"
            raise UserError(f"{source.path}: choose one of the splits {', '.join(data)}, as in {example}.")
        data = data[split]
    for column, feature in (data.features or {}).items():
        if isinstance(feature, datasets.Audio | datasets.Image):
            data = data.cast_column(column, type(feature)(decode=False))
    if isinstance(data, datasets.Dataset):
        bounds = [
            round(len(data) * int(end[:-1]) / 100) if "%" in end else int(end) if end else None for end in (start, stop)
        ]
        data = data.select(range(len(data))[slice(*bounds)])
    elif not re.fullmatch(r"\d*", start + stop):
        raise UserError(f"{source.path}: a stream's length is unknown, so slice it by row numbers, as in [:1000].")
    else:
        data = (data.take(int(stop)) if stop else data).skip(int(start or 0))
    fingerprint = digest([source.name, source.split, getattr(data, "_fingerprint", source.path)])
    folder = str(Path(path).absolute()) if Path(path).is_dir() else ""
    return RowSource(source.path, lambda: _numbered(source.path, data, folder), fingerprint, streaming)


def _parse_split(split: str) -> tuple[str, str, str]:
    if not (match := re.fullmatch(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", split)):
        raise UserError(f"Cannot read the split '{split}'. Write it like test, test[:500] or train[90%:].")
    return match[1], match[2] or "", match[3] or ""


def _numbered(label: str, values: Iterable[Any], folder: str = "") -> Iterator[Row]:
    for number, value in enumerate(values, 1):
        row = make_row(f"{label}, row {number}", value)
        row.folder = folder
        yield row


def from_python(label: str, rows: PythonRows) -> RowSource:
    """Stream any iterable of dicts, or a function that returns one. It must give every rank the same rows."""
    if isinstance(rows, Iterator):
        raise UserError(f"The rows of '{label}' can be read only once. Pass the generator function, or a data set.")

    def read() -> Iterator[Row]:
        return _numbered(label, rows if isinstance(rows, Iterable) else rows())

    return RowSource(label, read, digest([row.hash for row, _ in zip(read(), range(100), strict=False)]), True)


def split_off(source: RowSource, fraction: float, seed: int) -> tuple[RowSource, RowSource]:
    """Split by a seeded hash of each row, so that copies of a row land on the same side."""

    def draw(row: Row) -> float:
        return xxhash.xxh3_64_intdigest(row.hash.encode(), seed) / 2**64

    cut = fraction  # A stream gets the share on average; a finite source gets it exactly.
    if not source.streamed and len(draws := np.sort(np.fromiter(map(draw, source), float))):
        cut = draws[max(1, round(fraction * len(draws))) - 1]
    train = replace(source, keep=lambda row: draw(row) > cut, fingerprint=digest([source.fingerprint, seed, cut, 0]))
    held = replace(source, keep=lambda row: draw(row) <= cut, fingerprint=digest([source.fingerprint, seed, cut, 1]))
    return train, held
