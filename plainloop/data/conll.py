"""CoNLL: a word on each line, and an empty line after each sentence. A sentence is a row, with a list per column."""

import re
from collections.abc import Iterator
from itertools import groupby

from plainloop.console import counted
from plainloop.data.rows import Row, make_row

# A document's start; a comment, which the word "#" is not; and a contraction, whose words have lines of their own.
_NO_WORD = re.compile(r"-DOCSTART-|# ?[\w. -]+ = |# (newdoc|newpar|id )|\d+[-.]\d+(\t[^\t]*){9}$")


def read_conll(name: str, lines: Iterator[str], header: list[str] | None) -> Iterator[Row]:
    """Without `header`, the first column is `tokens` and the last is `tags`."""
    for is_blank, block in groupby(enumerate(lines, 1), key=lambda pair: not pair[1].strip()):
        words = [(number, _cells(line)) for number, line in block if not is_blank and not _NO_WORD.match(line)]
        if words:
            yield _sentence(name, words, header)


def _cells(line: str) -> list[str]:
    return (
        [cell.strip() for cell in line.strip(" \t\r\n").split("\t")] if "\t" in line else re.findall(r"[^ \r\n]+", line)
    )


def _sentence(name: str, words: list[tuple[int, list[str]]], header: list[str] | None) -> Row:
    where, width = f"{name}, line {words[0][0]}", len(header or words[0][1])
    if odd := next(((number, cells) for number, cells in words if len(cells) != width), None):
        problem = f"the line has {counted(len(odd[1]), 'column')}, and not {width}. Mend it."
        return Row(f"{name}, line {odd[0]}", {}, problem)
    columns = [list(column) for column in zip(*(cells for _, cells in words), strict=True)]
    if header:
        return make_row(where, dict(zip(header, columns, strict=True)))
    if width > 2 and len(words) > 2 and columns[0] == [str(number + 1) for number in range(len(words))]:
        return Row(where, {}, "the first column numbers the words. Name the columns: header: [id, tokens, tags, ...]")
    return make_row(where, {"tokens": columns[0]} | ({"tags": columns[-1]} if width > 1 else {}))
