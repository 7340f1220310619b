"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from plainloop.console import counted
from plainloop.data.fields import simplify
from plainloop.data.rows import MAX_ROW_CHARACTERS, Row, make_row
from plainloop.errors import UserError

HEADER_SEARCH_LINES = 50
_NO_HEADER = "If the file has no header line, name its columns in the source: {path: ..., header: [a, b]}"


def has_plain_quotes(lines: Iterator[str]) -> bool:
    """Whether a TSV file's quotes are text, as in GLUE: its lines are rows, with quotes that no writer leaves."""
    tabs: Counter[int] = Counter()
    stray: Counter[int] = Counter()
    for line in filter(str.strip, islice(lines, 100_000)):
        tabs[count := line.count("\t")] += 1
        cells = line.rstrip("\r\n").split("\t") if '"' in line else []
        stray[count] += any('"' in cell and not re.fullmatch(r' ?"[^"]*(""[^"]*)*"', cell) for cell in cells)
    usual = max(tabs, key=tabs.__getitem__, default=0)
    return usual > 0 and stray[usual] > tabs.total() - tabs[usual]


def read_table(
    name: str,
    lines: Iterator[str],
    known_columns: list[str],
    usual_delimiter: str,
    header: list[str] | None = None,
    plain_quotes: bool = False,
    whole: bool = False,
) -> Iterator[Row]:
    """With `whole`, for a file that is to be written again, unnamed columns and rows of only "" are kept too."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top, known = list(islice(lines, HEADER_SEARCH_LINES)), {simplify(column) for column in header or known_columns}
    if not "".join(top).strip():
        return
    start, delimiter = _find_header(top, known, usual_delimiter)
    is_named = bool(known & set(map(simplify, _cells(top[start], delimiter))))
    if header and {simplify(cell) for cell in _cells(top[start], delimiter)} == known:
        header = None  # It has that line after all.
    elif header:
        start = 0
        delimiter = max((usual_delimiter, *",;\t|"), key=lambda d: len(_cells(top[0], d)) == len(known))
    # Typed by hand as "a, b, c", the space belongs to the delimiter. Otherwise it is the cell's.
    first = re.sub(r'"[^"]*"', "q", top[start]).rstrip()
    spaced = delimiter + " " in first and not (header and re.search(re.escape(delimiter) + "[^ ]", first))
    aligned = spaced and f" {delimiter} " in first
    quoting: Any = csv.QUOTE_NONE if plain_quotes else csv.QUOTE_MINIMAL
    reader = csv.reader(
        chain(top[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True, quoting=quoting
    )
    line, advice = start + 1, "" if header or is_named else _NO_HEADER
    try:
        header = [cell.strip() for cell in header or next(reader)]
        names = [simplify(cell) for cell in header if cell]
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise UserError(f"{name}, line {line}: the column '{twice}' appears twice. Rename one. {advice}".strip())
        line = start + reader.line_num + 1
        if whole:
            named = max((position for position, cell in enumerate(header) if cell), default=0)
            header[:named] = [cell or f"Unnamed: {position}" for position, cell in enumerate(header[:named])]
        for cells in reader:
            if "".join(cells).strip() or (whole and cells == [""]):
                unpadded = [cell.rstrip(" ") for cell in cells] if aligned else cells
                row = _to_row(f"{name}, line {line}", header, unpadded, delimiter)
                row.from_table = True
                row.advice, row.problem = advice, row.problem and f"{row.problem} {advice}".strip()
                if plain_quotes and any(cell.startswith('"') for cell in cells):
                    row.notes.append("the file does not quote its cells, so their quotes are kept as text")
                if not spaced and any(cell.startswith(" ") for cell in cells[1:]):
                    row.notes.append(f"a space after {delimiter!r} is kept as text, as the header has none there")
                yield row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: cannot read the row ({error}). A cell that starts with a quote must end with one, "
            'and a quote inside it is written twice: "say ""hi""".'
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader(line.splitlines()[:1], delimiter=delimiter), [])


def _find_header(lines: list[str], known: set[str], usual_delimiter: str) -> tuple[int, str]:
    """The line and delimiter that give the most known column names. Lines above it are titles."""
    declared = re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)
    delimiters = [declared[1]] if declared else [usual_delimiter, ",", ";", "\t", "|"]

    def likelihood(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        number, delimiter = candidate
        cells = {simplify(cell) for cell in _cells(lines[number], delimiter)} - {""}
        matches = len(cells & known)
        # With no known name anywhere, take the first line with several cells, so that the error can list them.
        return matches, bool(matches) or len(cells) > 1, -number, len(cells)

    numbers = [number for number, line in enumerate(lines) if line.strip() and not (declared and number == 0)] or [0]
    return max(((number, delimiter) for number in numbers for delimiter in delimiters), key=likelihood)


def _to_row(where: str, header: list[str], cells: list[str], delimiter: str) -> Row:
    width = max(position + 1 for position, column in enumerate(header) if column or position == 0)
    if len(cells) < width or "".join(cells[width:]).strip():
        problem = f"the row has {counted(len(cells), 'cell')} and the header {width}."
        remedy = f"Quote cells that hold {delimiter!r} or a line break, and remove lines that are not rows."
        return Row(where, {}, f"{problem} {remedy}")
    if width > 1 and [cell.strip().removeprefix("\ufeff") for cell in cells[:width]] == header[:width]:
        return Row(where, {}, "the header appears again. Remove this line.")
    return make_row(where, {column: cell for column, cell in zip(header, cells, strict=False) if column})
