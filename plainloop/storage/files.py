"""Files and folders that are complete or absent, even after a kill or a full disk."""

import functools
import json
import os
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plainloop.errors import UserError, brief

FORMAT_VERSION = 2
_parse = json.JSONDecoder().decode  # json.loads would work out each line's encoding, and a report reads millions.
_MARK = "plainloop"  # In the name of everything temporary, so that it is never taken for a file of the user's.
_DISK_IS_FULL = (
    "No space left|quota exceeded|File too large|inline_container|iostream"  # The last two are torch's words.
)


def check_format(stored: dict[str, Any], path: Path) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {stored['format_version']}, from a newer plainloop. Upgrade to open it.")


def cannot_write(path: Path, error: Exception) -> UserError:
    remedy = "Mend that"
    if re.search(_DISK_IS_FULL, str(error)):
        remedy = "Free some disk space"
    elif re.search("Permission denied|not permitted|Read-only", str(error)):
        remedy = "Check the permissions"
    return UserError(
        f"Cannot write {path}: {brief(error)}\n{remedy}, then run the same command again. What was saved earlier is "
        "intact."
    )


def temporary_name(path: Path) -> Path:
    """The same in every process. `remove_leftovers` removes it."""
    return path.with_name(f".{path.name}.{_MARK}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which takes the place of `path` once it is safely on disk."""
    partial, old = (path.with_name(f".{path.name}.{end}") for end in (f"{os.getpid()}.{_MARK}.partial", f"{_MARK}.old"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for file in [*partial.rglob("*"), partial]:
            _sync(file)
        if partial.is_dir() and os.path.lexists(
            path
        ):  # A folder cannot be replaced in one move; `remove_leftovers` mends a kill between these two.
            path.rename(old)
        partial.replace(path)
        _sync(path.parent)
    finally:
        remove(partial)
    remove(old)


@contextmanager
def saving(path: Path) -> Iterator[Path]:
    """`replacing`, with a message for what the operating system refuses. Libraries in Rust pass that on as text."""
    try:
        with replacing(path) as partial:
            yield partial
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) or re.search(f"{_DISK_IS_FULL}|os error", str(error)):
            raise cannot_write(path, error) from None
        raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Clear up after a run that was killed while writing. Another run may be at work below it, and is left alone."""
    for parent in [folder, folder / "checkpoints", folder / "rollouts", *folder.glob("predictions/*/")]:
        for partial in list(parent.glob(f".*.{_MARK}.partial")):
            remove(partial)
        for old in list(parent.glob(f".*.{_MARK}.old")):
            path = old.with_name(old.name[1:].removesuffix(f".{_MARK}.old"))
            if path.exists():
                remove(old)
            else:
                old.rename(path)


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file())


def link_above(folder: Path, name: str | Path) -> Path | None:
    """The first link on the way from a folder to something in it."""
    return next((folder / parent for parent in Path(name).parents[-2::-1] if (folder / parent).is_symlink()), None)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove these, in this order, and the folders that they leave empty. Whatever else is there stays.

    What lies behind a link is the user's, so only the link goes.
    """
    for name in (names := list(names)):
        (link_above(folder, name) or folder / name).unlink(missing_ok=True)
    for parent in sorted({parent for name in names for parent in Path(name).parents} | {Path()}, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()


def carry_over(old: Path, new: Path, ours: Iterable[str]) -> None:
    """Before a folder of ours is replaced: copy what the user put in it into its successor."""
    for name in set(files_in(old)) - set(ours):
        if os.path.lexists(new / name):
            raise UserError(f"{old / name} is not this run's file, and the run needs its name. Move it away.")
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / name, new / name, follow_symlinks=False)


def write_text(path: Path, text: str) -> None:
    with saving(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def to_line(value: Any) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    write = functools.partial(
        json.dumps, ensure_ascii=False, default=lambda number: number.item()
    )  # NumPy's numbers too.
    try:
        return write(value, allow_nan=False) + "\n"
    except ValueError:
        return write(json.loads(write(value), parse_constant=lambda _: None)) + "\n"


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


def read_json_lines(path: Path, remedy: str = "Mend or delete that line.") -> Iterator[dict[str, Any]]:
    """The whole lines of a file that may still be growing, or was cut short."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n"):
                        yield _parse(line.removeprefix(BOM_UTF8).decode())
                except ValueError:
                    raise UserError(f"{path}, line {number} is damaged. {remedy}") from None
