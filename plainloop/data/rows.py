"""One row as the user wrote it, and the limits on its size."""

import base64
import io
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from plainloop.errors import UserError
from plainloop.hashes import digest

MAX_ROW_CHARACTERS = 20_000_000
MAX_NESTING = 50
TOO_BIG = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."


@dataclass
class Row:
    where: str  # "train.jsonl, line 7"
    data: dict[str, Any]
    problem: str | None = None  # Set in place of raising, so that several bad rows can be listed together.
    folder: str = ""  # Media paths are relative to this.
    index: int = 0  # Position in its source, from 0.
    notes: list[str] = field(default_factory=list)  # What the user should know of how it was read.
    columns: dict[str, str] = field(default_factory=dict)  # Its source's own names for the roles.
    class_names: dict[str, list[str]] = field(default_factory=dict)  # By column, what a ClassLabel's numbers stand for.
    from_arrow: bool = False  # Then an object has the keys of all others in its column, with null where it had none.
    advice: str = ""  # Its reader's, in case a column is missing.
    from_table: bool = False  # Then every cell is text, also one that stands for a list.

    @property
    def hash(self) -> str:
        return digest(self.data)


class WrittenFloat(float):
    """A JSON number that remembers its spelling: used as text, 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key '{max(values, key=keys.count)}' appears twice")
    return values


# NaN is how pandas writes a missing value.
parse_json = json.JSONDecoder(
    parse_float=WrittenFloat, parse_constant=lambda name: None, object_pairs_hook=_unique_keys
).decode


def make_row(where: str, value: Any) -> Row:
    """Turn what a reader found into a row of plain JSON values, or into a row with a problem."""
    if not isinstance(value, dict):
        return Row(where, {}, 'a row must be an object with named columns, such as {"text": "..."}.')
    try:
        data = _plain(value, 0)
    except UserError as error:
        return Row(where, {}, str(error))
    too_big = sum(len(cell if isinstance(cell, str) else repr(cell)) for cell in data.values()) > MAX_ROW_CHARACTERS
    return Row(where, {}, TOO_BIG) if too_big else Row(where, data)


def _plain(value: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise UserError(TOO_DEEP)
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if hasattr(value, "getexif"):  # A picture, as Pillow holds one.
        (value.convert("RGB") if value.mode == "CMYK" else value).save(
            file := io.BytesIO(), "PNG", exif=value.getexif()
        )
        value = file.getvalue()
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return _plain(value.tolist(), depth) if hasattr(value, "tolist") else str(value)  # Arrays; dates and decimals.


@dataclass
class RowSource:
    label: str
    read: Callable[[], Iterator[Row]]
    fingerprint: str  # Changes when the content does.
    streamed: bool
    keep: Callable[[Row], bool] | None = None
    count: Callable[[], int | None] = field(default=lambda: None)  # Its rows before any `map`, if that can be known.
    weight: float = 1.0
    name_in_mix: str = ""
    parts: list["RowSource"] = field(default_factory=list)  # Of a mix.
    map: str | None = None  # The name of the function that its rows pass through.
    mapped: str = ""  # A hash of what that made of them, unless they are streamed.
    if_empty: str = ""  # The error to raise if no row is kept.
    notes: list[str] = field(default_factory=list)  # On the source as a whole.
    is_from_python: bool = False

    def __iter__(self) -> Iterator[Row]:
        is_empty = True
        for index, row in enumerate(self.read()):
            row.index = index
            if self.keep is None or self.keep(row):
                is_empty = False
                yield row
        if is_empty and self.if_empty:
            raise UserError(self.if_empty)
