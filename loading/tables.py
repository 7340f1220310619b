"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from errors import UserError
from loading.columns import simplify
from loading.rows import MAX_ROW_CHARACTERS, Row, make_row

HEADER_SEARCH_LINES = 50
csv.field_size_limit(MAX_ROW_CHARACTERS)


def read_table(name: str, lines: Iterator[str], known_columns: list[str], usual_delimiter: str) -> Iterator[Row]:
    top = list(islice(lines, HEADER_SEARCH_LINES))
    if not "".join(top).strip():
        return
    start, delimiter = _find_header(top, {simplify(column) for column in known_columns}, usual_delimiter)
    # Typed by hand as "a, b, c" on every line, the space belongs to the delimiter. Otherwise it is the cell's.
    unquoted = re.sub(r'"[^"]*"', "q", "".join(top[start:]))
    spaced = delimiter + " " in top[start] and not re.search(re.escape(delimiter) + r"[^ \r\n]", unquoted)
    reader = csv.reader(chain(top[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        names = [simplify(cell) for cell in header if cell]
        if len(set(names)) < len(names):
            raise UserError(
                f"{name}, line {line}: the column '{max(names, key=names.count)}' appears twice. Rename one."
            )
        line = start + reader.line_num + 1
        for cells in reader:
            if "".join(cells).strip():
                yield _to_row(f"{name}, line {line}", header, cells, delimiter)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: cannot read the row ({error}). A cell that starts with a quote must end with one, "
            'and a quote inside it is written twice: "say ""hi""".'
        ) from None


def _find_header(lines: list[str], known: set[str], usual_delimiter: str) -> tuple[int, str]:
    """The line and delimiter that give the most known column names. Lines above it are titles."""
    declared = re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)
    delimiters = [declared[1]] if declared else [usual_delimiter, ",", ";", "\t", "|"]

    def likelihood(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        number, delimiter = candidate
        cells = {simplify(cell) for cell in next(csv.reader([lines[number]], delimiter=delimiter), [])} - {""}
        matches = len(cells & known)
        # With no known name anywhere, take the first line with several cells, so that the error can list them.
        return matches, bool(matches) or len(cells) > 1, -number, len(cells)

    numbers = [number for number, line in enumerate(lines) if line.strip() and not (declared and number == 0)] or [0]
    return max(((number, delimiter) for number in numbers for delimiter in delimiters), key=likelihood)


def _to_row(where: str, header: list[str], cells: list[str], delimiter: str) -> Row:
    width = max(position + 1 for position, column in enumerate(header) if column or position == 0)
    if len(cells) < width or "".join(cells[width:]).strip():
        problem = f"the row has {len(cells)} cells and the header {width}. Quote cells that hold {delimiter!r} or a "
        return Row(where, {}, problem + "line break, and remove lines that are not rows.")
    if width > 1 and [cell.strip().removeprefix("\ufeff") for cell in cells[:width]] == header[:width]:
        return Row(where, {}, "the header appears again. Remove this line.")
    return make_row(where, {column: cell for column, cell in zip(header, cells, strict=False) if column})
