"""A folder of pictures as rows. A picture's `label` is the folder that it lies in, if that is below the top."""

from collections.abc import Iterator
from pathlib import Path

from plainloop.data.fields import kind_of_file
from plainloop.data.rows import Row

_SPLITS = {"train", "test", "val", "valid", "validation", "eval"}


def find_pictures(root: Path) -> list[Path]:
    files = (file for file in root.rglob("*") if kind_of_file(file.name) == "image" and file.is_file())
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(root).parts))


def holds_splits(root: Path, pictures: list[Path]) -> bool:
    """Then its top folders are no classes."""
    return {file.relative_to(root).parts[0].lower() for file in pictures} <= _SPLITS


def read_pictures(root: Path, pictures: list[Path]) -> Iterator[Row]:
    for file in pictures:
        first, *rest = (name := file.relative_to(root)).parts
        label = {"label": first} if rest else {}
        yield Row(str(file), {"image": name.as_posix()} | label, folder=str(root.absolute()))
