"""The rows that a limit touched: an answer was cut off, or an input truncated. A comparison can leave them out."""

from collections.abc import Iterable, Iterator
from typing import Any

KINDS = ("cut_off", "truncated")


class CutRows:
    """Their positions in one evaluation."""

    def __init__(self) -> None:
        self.rows: dict[str, set[int]] = {kind: set() for kind in KINDS}

    def watch(self, lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for position, line in enumerate(lines):
            if any(text.get("cut_off") for text in [line, *line.get("sample_parts", [])]):
                self.rows["cut_off"].add(position)
            if line.get("truncated"):
                self.rows["truncated"].add(position)
            yield line
