"""What the terminal shows. Only the main process prints."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

from tqdm import tqdm

MOST_GROUPS_SHOWN = 20


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def say(text: str) -> None:
    if is_main_process():
        tqdm.write(text)
        sys.stdout.flush()


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    """Once a pipe or a terminal has closed, printing does nothing, where it would raise before the run has saved."""
    with redirect_stdout(_PipeSafe(sys.stdout)), redirect_stderr(_PipeSafe(sys.stderr)):  # type: ignore[type-var]
        yield


class _PipeSafe:
    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return partial(self._attempt, name) if name in ("write", "flush") else getattr(self.stream, name)

    def _attempt(self, name: str, *text: str) -> Any:
        try:
            return getattr(self.stream, name)(*text)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())  # Also for Python's last flush.
            return getattr(self.stream, name)(*text)


def progress_bar(name: str, total: int | None, unit: str, **options: Any) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 20  # Keep log files short.
    return tqdm(desc=name, total=total, unit=unit, disable=not is_main_process(), mininterval=interval, **options)


def advance(bar: tqdm | None, count: int) -> None:
    """By an estimate, which never passes the total."""
    if bar is not None:
        bar.update(min(count, (bar.total or math.inf) - bar.n))


def table(rows: Sequence[Sequence[Any]]) -> str:
    """The first column to the left, the others to the right."""
    cells = [[f"{cell:.4f}" if isinstance(cell, float) else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line) for line in lines)


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def lost_rows(lost: dict[str, int]) -> str:
    """In words: 3 dropped, 1 no target."""
    return ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in lost.items() if count)


def group_name(group: dict[str, str | None]) -> str:
    return ", ".join(f"{column}={'(no value)' if value is None else value}" for column, value in group.items())
