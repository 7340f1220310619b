"""A `map` runs once for each row, as it may draw random numbers or keep state. All passes and ranks read its result."""

import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from plainloop.data.cache_files import open_entry
from plainloop.data.rows import Row
from plainloop.data.shape import RowMap
from plainloop.hashes import digest

Reader = Callable[[], Iterator[Row]]
_COMPARED = 200  # Rows of a stream.


def map_once(read: Reader, name: str, function: RowMap, source: list[Any]) -> tuple[Reader, str]:
    """A reader of the stored result, and a hash of it. `source` says which rows went in."""

    def write(file: Path) -> dict[str, Any]:
        hashes, count = "", 0
        with file.open("wb") as stored:
            for row in read():
                pickle.dump(row, stored)
                hashes, count = digest([hashes, row.data, row.problem]), count + 1
        return {"rows": count, "hashes": hashes}

    def replay() -> Iterator[Row]:
        with file.open("rb") as stored:
            for _ in range(facts["rows"]):
                yield pickle.load(stored)

    file, facts = open_entry([source, name], ".rows", write, makers=[function], named=[name])
    return replay, facts["hashes"]


def repeats(read: Reader) -> bool:
    """A stream cannot be stored, so its `map` runs in every pass. Whether two passes start alike."""
    first, second = ([row.hash for row in islice(read(), _COMPARED)] for _ in range(2))
    return first == second
