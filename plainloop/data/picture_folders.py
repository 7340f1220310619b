"""A folder of pictures as rows. A picture's `label` is the folder that it lies in, if that is below the top."""

import re
from collections.abc import Iterator
from pathlib import Path

from plainloop.data.documents import files_under
from plainloop.data.fields import kind_of_file
from plainloop.data.rows import Row

_SPLIT = re.compile(r"(?i)(.*[\W_])?(train(ing)?|test(ing)?|val(id|idation)?|eval(uation)?|dev)([\W_\d].*|set|data)?")


def find_pictures(root: Path) -> list[Path]:
    files = (file for file in files_under(root) if kind_of_file(file.name) == "image")
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(root).parts)]


def split_among(root: Path, pictures: list[Path]) -> str | None:
    """A top folder that is a split, and no class. `train` beside `bus` is a class, unless it holds folders."""
    places = [file.relative_to(root).parts for file in pictures]
    splits = [parts for parts in places if len(parts) > 1 and _SPLIT.fullmatch(parts[0])]
    if len(splits) < len(places):
        nested = {parts[:2] for parts in splits if len(parts) > 2}
        has_classes = len(nested) > len({top for top, _ in nested})
        splits = sorted(nested) if has_classes else []
    return next((parts[0] for parts in sorted(splits, key=lambda parts: "train" not in parts[0].lower())), None)


def read_pictures(root: Path, pictures: list[Path]) -> Iterator[Row]:
    for file in pictures:
        first, *rest = (name := file.relative_to(root)).parts
        label = {"label": first} if rest else {}
        yield Row(str(file), {"image": name.as_posix()} | label, folder=str(root.absolute()))
