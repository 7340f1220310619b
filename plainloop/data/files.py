"""Read one data file into rows, with every value as it was written."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from plainloop.data.arrow import read_parquet
from plainloop.data.conll import read_conll
from plainloop.data.rows import MAX_ROW_CHARACTERS, TOO_BIG, TOO_DEEP, Row, make_row, parse_json
from plainloop.data.sheets import sheet_lines
from plainloop.data.tables import has_plain_quotes, read_table
from plainloop.errors import UserError, brief

_CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio")
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", *_CONLL)
MAX_JSON_CHARACTERS = 1_000_000_000  # A JSON array is parsed whole.


def file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(
    path: Path,
    encoding: str,
    known_columns: list[str],
    header: list[str] | None = None,
    sheet: str | None = None,
    whole: bool = False,
) -> Iterator[Row]:
    """`known_columns` are the names that mark the header of a table. `read_table` explains `whole`."""
    kind = file_format(path)
    if kind not in FORMATS:
        raise UserError(
            f"{path}: cannot read this format. Save it as CSV (UTF-8) or JSON Lines. "
            f"The formats are {', '.join(FORMATS)}, and .gz of the text formats."
        )
    kind = ".conll" if kind in _CONLL or (kind == ".txt" and known_columns[:1] == ["tokens"]) else kind
    if header and kind not in (".csv", ".tsv", ".xlsx", ".conll"):
        raise UserError(f"{path}: `header` is for tables and CoNLL. To rename a column, use `columns`.")
    try:
        if kind == ".parquet":
            yield from read_parquet(path)
        elif kind == ".xlsx":
            yield from read_table(str(path), sheet_lines(path, sheet), known_columns, ",", header, whole=whole)
        elif kind in (".csv", ".tsv"):
            delimiter = "," if kind == ".csv" else "\t"
            plain = kind == ".tsv" and has_plain_quotes(_lines(path, encoding))
            yield from read_table(str(path), _lines(path, encoding), known_columns, delimiter, header, plain, whole)
        elif kind == ".conll":
            yield from read_conll(str(path), _lines(path, encoding), header)
        elif kind == ".json" or (kind != ".txt" and _is_one_document(path, encoding)):
            yield from _read_json(path, encoding)
        else:
            yield from _read_lines(path, encoding, as_json=kind != ".txt")
    except UnicodeError:
        raise UserError(
            f"{path}: the file's encoding is not {encoding}. Save it as UTF-8, or set data.encoding: "
            "cp1252 for a CSV from Excel on Windows, utf-16 for its 'Unicode text'."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: cannot read the file ({brief(error)}). Check it, or copy it again.") from None


def _lines(path: Path, encoding: str, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding, newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise UserError(f"{path}, line {number}: {TOO_BIG}")
            if "\0" in line:  # Not text: UTF-16 read as something else.
                raise UnicodeError
            yield line.removeprefix("\ufeff") if number == 1 else line


def _is_one_document(path: Path, encoding: str) -> bool:
    """Whether a file that is named as JSON Lines starts as an array does, or an object that is spread over lines."""
    start = next((line.strip() for line in _lines(path, encoding, MAX_JSON_CHARACTERS) if line.strip()), "")
    return start.startswith("[") or start == "{"


def _read_lines(path: Path, encoding: str, as_json: bool) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, encoding), 1):
        where = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            yield make_row(where, parse_json(line.removeprefix("\ufeff")) if as_json else {"text": line.rstrip("\r\n")})
        except RecursionError:
            yield Row(where, {}, TOO_DEEP)
        except ValueError as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else brief(error)
            yield Row(where, {}, f"not valid JSON ({cause}). Each line must be one whole object: mend or remove it.")


def _read_json(path: Path, encoding: str) -> Iterator[Row]:
    lines, size = [], 0
    for line in _lines(path, encoding, MAX_JSON_CHARACTERS + 1):
        lines.append(line)
        if (size := size + len(line)) > MAX_JSON_CHARACTERS:
            raise UserError(f"{path}: over the limit of {MAX_JSON_CHARACTERS:,} characters. Save it as .jsonl.")
    try:
        document = parse_json("".join(lines))
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}") from None
    except ValueError as error:
        if getattr(error, "msg", "") == "Extra data":  # JSON Lines is often saved as .json.
            yield from _read_lines(path, encoding, as_json=True)
            return
        raise UserError(f"{path}: not valid JSON ({brief(error)}). Mend it there.") from None
    if isinstance(document, dict):
        tables = [key for key, value in document.items() if isinstance(value, list) and value]
        tables = [key for key in tables if isinstance(document[key][0], dict)]
        if {"messages", "conversations"} & set(tables) and {"role", "from"} & set(document[tables[0]][0]):
            tables = []  # One conversation, not a wrapper.
        if len(tables) > 1:
            raise UserError(f"{path}: holds several lists of rows ({', '.join(tables)}). Save each in its own file.")
        document = document[tables[0]] if tables else [document]
    for number, value in enumerate(document if isinstance(document, list) else [document], 1):
        yield make_row(f"{path}, row {number}", value)
