"""An Excel sheet, as the lines of a CSV file."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from plainloop.errors import UserError
from plainloop.imports import require


def sheet_lines(path: Path, name: str | None) -> Iterator[str]:
    openpyxl = require("openpyxl", f"{path}: reading .xlsx")
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise OSError(error) from None
    with closing(book):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs store wrong ones, which would hide rows.
        sheets = {s.title: s for s in book.worksheets if any(any(row) for row in s.iter_rows(values_only=True))}
        if name not in sheets and (name or len(sheets) > 1):
            example = f"{{path: {path}, name: {next(iter(sheets), 'Sheet1')}}}"
            raise UserError(f"{path}: choose one of the sheets {', '.join(sheets)}, as in {example}.")
        width = 0
        for row in sheets[name or next(iter(sheets))].iter_rows() if sheets else []:
            width = max(width, len(row))  # Empty cells at the end of a row are not stored.
            cells = [*map(_as_shown, row), *[""] * (width - len(row))]
            yield ",".join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"


def _as_shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and (form := re.fullmatch(r"(0+(?:\.(0+))?)(%?)", cell.number_format)):
        return f"{value * (100 if form[3] else 1):0{len(form[1])}.{len(form[2] or '')}f}{form[3]}"  # 007, 1.50, 5%
    return "" if value is None else str(value)
