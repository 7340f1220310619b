"""Files and folders that are complete or absent, even after a kill or a full disk."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from errors import UserError, brief

FORMAT_VERSION = 1


def check_format(stored: dict[str, Any], path: Path) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {stored['format_version']}, from a newer plainloop. Upgrade to open it.")


def cannot_write(path: Path, error: Exception) -> UserError:
    return UserError(
        f"Cannot write {path}: {brief(error)}\nFree some disk space or check the permissions, then run the same "
        "command again. What was saved earlier is intact."
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which takes the place of `path` once it is safely on disk."""
    partial, old = (path.with_name(f".{path.name}.{os.getpid()}.partial"), path.with_name(f".{path.name}.old"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for file in [*partial.rglob("*"), partial]:
            _sync(file)
        if path.is_dir():  # A folder cannot be replaced in one move; `tidy` mends a kill between these two.
            path.rename(old)
        partial.replace(path)
        _sync(path.parent)
    finally:
        remove(partial)
    remove(old)


@contextmanager
def saving(path: Path) -> Iterator[Path]:
    """`replacing`, for code that only writes: its failure is the disk's, whichever library reports it."""
    try:
        with replacing(path) as partial:
            yield partial
    except (OSError, RuntimeError, SafetensorError) as error:
        raise cannot_write(path, error) from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def tidy(folder: Path) -> None:
    """Clear up after a process that was killed while writing."""
    for partial in list(folder.rglob(".*.partial")):
        remove(partial)
    for old in list(folder.rglob(".*.old")):
        path = old.with_name(old.name[1:].removesuffix(".old"))
        if path.exists():
            remove(old)
        else:
            old.rename(path)


def write_text(path: Path, text: str) -> None:
    with saving(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def to_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda number: number.item()) + "\n"  # NumPy's numbers too.


@contextmanager
def json_lines(path: Path | None) -> Iterator[Callable[[Any], object]]:
    """Yields a function that writes one line. With no path, it writes nothing."""
    if path is None:
        yield lambda value: None
        return
    try:
        with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield lambda value: file.write(to_line(value))
    except OSError as error:
        raise cannot_write(path, error) from None


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a file that may still be growing, or was cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
