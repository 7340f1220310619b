"""Data that carries a schema: Parquet files, saved data sets, and those on the hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from plainloop.config import Source
from plainloop.data.rows import Row, make_row
from plainloop.errors import UserError, brief


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        features = {}
        with suppress(LookupError, TypeError, ValueError):  # Only files that `datasets` wrote have them.
            features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        yield from _rows(
            str(path), (value for batch in file.iter_batches(256) for value in batch.to_pylist()), features
        )
    except pyarrow.ArrowInvalid as error:
        raise OSError(error) from None


def read_dataset(label: str, data: Any) -> Iterator[Row]:
    return _rows(label, data, data.features.to_dict() if data.features else {})


def _rows(label: str, values: Iterable[Any], features: dict[str, Any]) -> Iterator[Row]:
    class_names = _class_names(features)
    for number, value in enumerate(values, 1):
        row = make_row(f"{label}, row {number}", value)
        row.class_names, row.from_arrow = class_names, True
        yield row


def _class_names(features: dict[str, Any], prefix: str = "") -> dict[str, list[str]]:
    """By column, the names of a ClassLabel or of a list of them."""
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else {}
        if feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[prefix + column] = feature["names"]
        elif "_type" not in feature:
            found |= _class_names(feature, f"{prefix}{column}.")
    return found


def open_dataset(source: Source, saved: bool, streaming: bool, usual_split: str) -> tuple[Any, int | None]:
    """The rows that the source selects, and their number if that is known."""
    import datasets

    split, start, stop = _parse_split(source.split or "")
    path, options = os.path.expanduser(source.path), {"streaming": streaming, "revision": source.revision}
    try:
        data = datasets.load_from_disk(path) if saved else datasets.load_dataset(path, source.name, **options)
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
    data = without_decoding(data)
    if isinstance(data, datasets.Dataset):
        bounds = [
            round(len(data) * int(end[:-1]) / 100) if "%" in end else int(end) if end else None for end in (start, stop)
        ]
        data = data.select(range(len(data))[slice(*bounds)])
        return data, len(data)
    if not re.fullmatch(r"\d*", start + stop):
        raise UserError(f"{source.path}: a stream's length is unknown, so slice it by row numbers, as in [:1000].")
    listed = getattr((data.info.splits or {}).get(split), "num_examples", None)
    end = min(filter(None, [listed, int(stop or 0)]), default=None)
    return (data.take(int(stop)) if stop else data).skip(int(start or 0)), end and end - int(start or 0)


def without_decoding(data: Any) -> Any:
    """Pictures and clips stay as their files' bytes."""
    import datasets

    for column, feature in (data.features or {}).items():
        inner = getattr(feature, "feature", feature)
        if isinstance(inner, datasets.Audio | datasets.Image):
            raw = type(inner)(decode=False)
            data = data.cast_column(column, raw if inner is feature else datasets.List(raw))
    return data


def _parse_split(split: str) -> tuple[str, str, str]:
    if not (match := re.fullmatch(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", split)):
        raise UserError(f"Cannot read the split '{split}'. Write it like test, test[:500] or train[90%:].")
    return match[1], match[2] or "", match[3] or ""
