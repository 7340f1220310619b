"""Rows that a caller passes from Python: a stream, or a whole set that is at hand."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from plainloop.data.arrow import read_dataset, without_decoding
from plainloop.data.rows import Row, RowSource, make_row
from plainloop.errors import UserError
from plainloop.hashes import digest

PythonRows = Iterable[dict[str, Any]] | Callable[[], Iterable[dict[str, Any]]]


@dataclass
class StoredRows:
    """Rows from Python that are all at hand. They are then a set like a file's, and no stream."""

    rows: Any

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)


def as_stored(rows: Any) -> Any:
    """A list, a datasets.Dataset or a data frame as StoredRows. Anything else stays as it is."""
    if isinstance(rows, Mapping | str | Path):
        raise UserError("Give rows as a list of dicts, a Dataset or a data frame. A file's name goes into the config.")
    if hasattr(rows, "notna"):  # pandas
        return StoredRows(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if hasattr(rows, "to_dicts"):  # Polars
        return StoredRows(rows.to_dicts())
    if hasattr(rows, "cast_column") and isinstance(rows, Sized):
        return StoredRows(without_decoding(rows))
    return StoredRows(rows) if isinstance(rows, list | tuple) else rows


def open_python_rows(label: str, rows: PythonRows) -> RowSource:
    """Stream any iterable of dicts, or a function that returns one. It must give every rank the same rows."""
    if isinstance(rows, Iterator):
        raise UserError(f"The rows of '{label}' can be read only once. Pass the generator function, or a data set.")
    is_stored = isinstance(rows, StoredRows)
    given = as_stored(rows) if hasattr(rows, "notna") else rows  # A data frame would give its columns' names.

    def read() -> Iterator[Row]:
        values = given.rows if isinstance(given, StoredRows) else given if isinstance(given, Iterable) else given()
        if hasattr(values, "features") and hasattr(values, "cast_column"):
            return read_dataset(label, values)
        return (make_row(f"{label}, row {number}", value) for number, value in enumerate(values, 1))

    if is_stored:
        fingerprint = ""
        for row in read():
            fingerprint = digest([fingerprint, row.hash, row.class_names])
    else:
        fingerprint = digest([row.hash for row in islice(read(), 100)])  # storage/streams.py has the rest.
    notes: list[str] = []
    if not is_stored and isinstance(rows, Sized):
        notes.append(
            f"train() streams the rows of '{label}': they are shuffled only through a buffer. "
            "fit() takes them as a whole set, with epochs"
        )
    return RowSource(label, read, fingerprint, streamed=not is_stored, notes=notes, is_from_python=True)
