"""A stream cannot be known in advance. A run notes a digest of the rows that it has read, and reads those again."""

from typing import Any

from plainloop.data.sets import StreamedSet
from plainloop.startup.data import RunData

Streams = dict[str, Any]  # For each, the number of rows and their digest.


def read_so_far(data: RunData, earlier: Streams) -> Streams:
    """A resumed run may not yet have come as far as its earlier start."""
    return {key: max(list(stream.read), earlier.get(key, [])) for key, stream in _streams(data).items()}


def changed_streams(data: RunData, earlier: Streams) -> list[str]:
    streams = {key: stream for key, stream in _streams(data).items() if key in earlier}
    changed = [key for key, stream in streams.items() if not stream.starts_with(*earlier[key])]
    return [f"{key}: other rows, pictures or clips" for key in changed]


def _streams(data: RunData) -> dict[str, StreamedSet]:
    sets: dict[str, Any] = {"data.train": data.train}
    if parts := getattr(data.train, "parts", []):
        sets = {f"data.train.{number}": part for number, part in enumerate(parts)}
    sets |= {f"data.eval.{name}": own for name, own in data.eval_sets.items()}
    return {key: own for key, own in sets.items() if isinstance(own, StreamedSet)}
