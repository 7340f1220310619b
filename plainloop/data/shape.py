"""The one place where a row takes its source's shape, whatever its format: the user's `map`, and `columns`."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from plainloop.chunks import chunks
from plainloop.config import Given, Source
from plainloop.data.fields import named_classes
from plainloop.data.rows import Row, make_row
from plainloop.errors import FAILURES, UserError, blame
from plainloop.imports import import_named

_ROWS_A_SEED = 32  # Seeding takes longer than most functions do for a row.


RowMap = Callable[[dict[str, Any]], Any]


def load_map(source: Source, given: Given) -> RowMap | None:
    if not source.map:
        return None
    function = import_named(source.map, f"{source.path}: map", given)
    if not callable(function):
        raise UserError(f"{source.path}: map must name a function of one row, and '{source.map}' is none.")
    return function


def shape_each(source: Source, function: RowMap | None, rows: Iterable[Row]) -> Iterator[tuple[Row, list[Row]]]:
    """Each row, with those that it becomes."""
    pairs = _map_all(function, iter(rows)) if function else ((row, [row]) for row in rows)
    for row, results in pairs:
        for shaped in results:
            shaped.columns = source.columns
            if source.media:
                shaped.folder = os.path.abspath(os.path.expanduser(source.media))
        yield row, results


def _map_all(function: RowMap, rows: Iterator[Row]) -> Iterator[tuple[Row, list[Row]]]:
    """What it draws from the global generators is the same in every pass and on every rank."""
    from plainloop.rng import fork_rng  # Here, so that a report starts without torch.

    for number, some in enumerate(chunks(rows, _ROWS_A_SEED)):
        with fork_rng(seed=number):
            results = [[row] if row.problem else _mapped(function, row) for row in some]
        yield from zip(some, results, strict=True)


def _mapped(function: RowMap, row: Row) -> list[Row]:
    # It sees classes by name: once it has made new numbers, the names of the old ones would be wrong.
    data = copy.deepcopy(row.data) | {
        key: named_classes(row.data[key], names) for key, names in row.class_names.items() if key in row.data
    }
    try:
        result = function(
            {key: value for key, value in data.items() if value is not None or key not in row.class_names}
        )
        results = [] if result is None else [result] if isinstance(result, dict | str) else list(result)
    except FAILURES as error:
        return [Row(row.where, {}, f"the map function failed: {blame(error)}")]
    rows = []
    for number, value in enumerate(results, 1):
        where = f"{row.where} ({number} of {len(results)})" if len(results) > 1 else row.where
        made = make_row(where, value)
        problem = made.problem and f"after the map function, {made.problem}"
        kept: dict[str, Any] = {"folder": row.folder, "from_arrow": row.from_arrow, "from_table": row.from_table}
        rows.append(replace(made, problem=problem, notes=[*row.notes], **kept))
    return rows
