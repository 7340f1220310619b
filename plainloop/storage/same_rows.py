"""Scores compete for best/ only if they are of the same rows. A run's predictions say which those were."""

from contextlib import suppress
from pathlib import Path

from plainloop.data.sets import ExampleSet, StoredSet
from plainloop.errors import UserError
from plainloop.hashes import digest
from plainloop.storage.files import read_json_lines


def rows_evaluated(predictions: list[Path]) -> dict[str, str]:
    """For each set, a digest of the rows in its latest file."""
    digests = {}
    for name, file in {file.parent.name: file for file in sorted(predictions)}.items():
        with suppress(UserError, LookupError, TypeError):  # The report names a damaged file.
            if file.read_bytes().endswith(b"\n"):
                rows = ""
                for line in read_json_lines(file):
                    rows = digest([rows, line["hash"]])
                digests[name] = rows
    return digests


def rows_of(data: ExampleSet) -> str | None:
    """The same digest, if it can be known without reading a stream. Training examples have no hash, and give none."""
    if not isinstance(data, StoredSet):
        return None
    rows = ""
    for example in data:
        rows = digest([rows, example.hash]) if example.hash else rows
    return rows or None


def other_rows(name: str) -> UserError:
    return UserError(
        f"data.eval.{name}: its rows are not those that this run has evaluated so far, so the scores could not be "
        "compared. Has its file, its `map` or the task's `encode` changed? Undo that, and run the same command. To "
        "start afresh, choose another output_dir, or add --overwrite."
    )
