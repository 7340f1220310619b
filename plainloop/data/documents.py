"""`documents: true`: each file of a folder tree is one row, with its `text` and its name as `file`."""

import os
from collections.abc import Iterator
from pathlib import Path

from plainloop.data.rows import MAX_ROW_CHARACTERS, TOO_BIG, Row, make_row
from plainloop.errors import first_few


def files_under(root: Path) -> list[Path]:
    """Sorted. Links to folders are followed, unless they lead back up."""

    def walk(folder: Path, above: list[Path]) -> Iterator[Path]:
        for path in folder.iterdir():
            if path.is_dir() and not any(own.is_relative_to(path.resolve()) for own in above):
                yield from walk(path, [*above, path.resolve()]) if os.access(path, os.R_OK) else ()
            elif path.is_file():
                yield path

    return sorted(walk(root, [root.resolve()]))


def sort_documents(files: list[Path], root: Path, encoding: str) -> tuple[list[Path], list[str]]:
    """Those to read, and notes on the others."""
    hidden = {file for file in files if any(part.startswith(".") for part in file.relative_to(root).parts)}
    visible = [file for file in files if file not in hidden]
    unreadable = {file for file in visible if _text_of(file, encoding) is None}
    notes = [
        *unread(sorted(hidden), root, "as they are hidden"),
        *unread(sorted(unreadable), root, f"as they are no text in {encoding} (see data.encoding)"),
    ]
    return [file for file in visible if file not in unreadable], notes


def read_documents(files: list[Path], root: Path, encoding: str) -> Iterator[Row]:
    for file in files:
        text = _text_of(file, encoding) or ""
        if len(text) > MAX_ROW_CHARACTERS:
            yield Row(str(file), {}, TOO_BIG)
        else:
            yield make_row(str(file), {"text": text, "file": file.relative_to(root).as_posix()})


def unread(files: list[Path], root: Path, why: str) -> list[str]:
    """A note on these files, if there are any."""
    if not files:
        return []
    names = first_few([file.relative_to(root).as_posix() for file in files], 3)
    return [f"{len(files)} of the files in {root} are not read ({names}), {why}"]


def _text_of(file: Path, encoding: str) -> str | None:
    try:
        with file.open(encoding=encoding) as opened:
            text = opened.read(MAX_ROW_CHARACTERS + 1).removeprefix("\ufeff")
    except UnicodeError:
        return None
    return None if "\0" in text else text
