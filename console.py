"""What the terminal shows. Only the main process prints."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from metrics.scoreboard import EvalResult

MOST_GROUPS_SHOWN = 20


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def say(text: str) -> None:
    if is_main_process():
        tqdm.write(text)
        sys.stdout.flush()


def progress_bar(name: str, total: int | None, unit: str, **options: Any) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 20  # Keep log files short.
    return tqdm(desc=name, total=total, unit=unit, disable=not is_main_process(), mininterval=interval, **options)


def table(rows: Sequence[Sequence[Any]]) -> str:
    """The first column to the left, the others to the right."""
    cells = [[f"{cell:.4f}" if isinstance(cell, float) else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line) for line in lines)


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def group_name(group: dict[str, str | None]) -> str:
    return ", ".join(f"{column}={'(no value)' if value is None else value}" for column, value in group.items())


def show_evaluation(step: int, result: EvalResult) -> None:
    rows: list[list[Any]] = [[f"step {step}, {result.seconds:.1f} s", "rows", "tokens", *result.scores]]
    for part in result.groups[: MOST_GROUPS_SHOWN + 1]:
        name = f"  {group_name(part.group)}" if part.group else result.name
        rows.append([name, part.examples, part.tokens, *(part.scores.get(key, "-") for key in result.scores)])
    notes = [f"{count} {kind.replace('_', ' ')}" for kind, count in result.lost.items() if count]
    if (hidden := len(result.groups) - 1 - MOST_GROUPS_SHOWN) > 0:
        notes.append(f"{hidden} more groups in metrics.jsonl")
    say("\n" + table(rows) + (f"\n  ({', '.join(notes)})" if notes else ""))
