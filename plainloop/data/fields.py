"""Find the columns that play each role in a row, and read them as text or lists."""

import ast
import difflib
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from plainloop.data.rows import Row, make_row, parse_json
from plainloop.errors import UserError
from plainloop.text import tidy

EMPTY_PROMPT = "the prompt is empty"  # A note on a row. A set in which every row has it is refused.
BLANK_TARGET = (  # A note that is shown if every row of a set has it.
    "the answer is blank, so predictions are scored against the empty text. To label rows, use predict.py"
)
MAX_GROUPS = 500

_ABSENT: Any = object()
# What a row shows of how its file numbers the choices or classes.
HAS_A_ZERO, IS_ONE_PAST_THE_END = "a label is 0", "a label is one too high"
_ENDINGS = {"image": "jpg jpeg png webp gif bmp tif tiff avif ppm", "audio": "wav flac mp3 ogg opus"}
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\w]+"""


@lru_cache(4096)
def simplify(name: str) -> str:
    """Column names also match in any case."""
    return tidy(name).casefold()


@lru_cache(256)
def _by_simple_name(columns: tuple[str, ...]) -> dict[str, str]:
    return {simplify(column): column for column in reversed(columns)}


def find_column(data: dict[str, Any], name: str) -> str | None:
    return name if name in data else _by_simple_name(tuple(data)).get(simplify(name))


def find_value(data: dict[str, Any], path: str, default: Any = None) -> Any:
    """The value of a column, or of a dotted path into one, such as answers.text.0."""
    value: Any = data
    for key in [path] if "." not in path or find_column(data, path) else path.split("."):
        if isinstance(value, str) and value.startswith(("[", "{")):  # A table's cell.
            value = _parsed(value)
        if isinstance(value, dict) and (column := find_column(value, key)) is not None:
            value = value[column]
        elif isinstance(value, list) and re.fullmatch(r"-?\d+", key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        else:
            return default
    return value


def kind_of_file(name: Any) -> str | None:
    """image or audio, by the name's ending."""
    ending = name.rpartition(".")[2].lower() if isinstance(name, str) and "." in name else None
    return next((kind for kind, endings in _ENDINGS.items() if ending in endings.split()), None)


def named_classes(value: Any, names: list[str]) -> Any:
    """A ClassLabel's number, or a list of them, as names. None for -1, which stands for no target."""
    if isinstance(value, list):
        return None if value and all(item == -1 for item in value) else [named_classes(v, names) for v in value]
    return None if value == -1 else names[value] if isinstance(value, int) and 0 <= value < len(names) else value


def _parsed(text: str) -> Any:
    """JSON, or what pandas writes for a list or an array. None if it is neither."""
    with suppress(ValueError, RecursionError):
        return parse_json(text)
    if re.fullmatch(rf"\[\s*(?:{_ITEM})(?:\s+(?:{_ITEM}))+\s*\]", text := text.strip()):  # An array has no commas.
        items = re.findall(_ITEM, text)
        text = "" if "..." in items else f"[{', '.join(items)}]"  # A long one is cut short.
    text = re.sub(r"\}\r?\n *\{", "}, {", text)  # Nor has an array of objects.
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        plain = _WithoutNumPy().visit(ast.parse(text, mode="eval"))
        return make_row("", {"": ast.literal_eval(plain)}).data.get("")
    return None


class _WithoutNumPy(ast.NodeTransformer):
    """array([30], dtype=int32) is the list, and np.int64(30) the number."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_numpy = re.fullmatch(r"array|np\.\w+", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_numpy and node.args else node

    def visit_Constant(self, node: ast.Constant) -> Any:
        if node.value is ...:
            raise ValueError("A long array is cut short.")
        return node


def in_cell(text: str) -> Any:
    """The object or the list that a table's cell spells; or else the text."""
    parsed = _parsed(f"[{text}]")
    return parsed[0] if isinstance(parsed, list) and parsed else text


def as_text(value: Any, name: str) -> str:
    if value is None:
        raise UserError(f"'{name}' is null. Fill it in or remove the row.")
    if isinstance(value, dict | list):
        raise UserError(f"'{name}' must be text, but is {json.dumps(value)[:60]}. Check data.columns.")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"'{name}' holds half of a Unicode character (a lone surrogate). Remove it.") from None
    return text


def as_list(value: Any, name: str) -> list[Any]:
    """A list, or a table cell that holds one."""
    parsed = _parsed(value) if isinstance(value, str) else value
    if not isinstance(parsed, list):
        raise UserError(f'\'{name}\' must be a list, such as ["a", "b"], but is {json.dumps(value)[:60]}.')
    return parsed


def check_group_count(column: str, count: int) -> None:
    if count > MAX_GROUPS:
        raise UserError(f"eval.group_by: '{column}' has over {MAX_GROUPS} values, the limit. Use a coarser column.")


def group_of(data: dict[str, Any], columns: list[str]) -> dict[str, str | None]:
    """The row's value in each column, as text. None where it has no value."""
    group: dict[str, str | None] = {}
    for column in columns:
        value = find_value(data, column)
        if isinstance(value, dict | list):
            value = json.dumps(value, ensure_ascii=False, sort_keys=True)
        group[column] = None if value is None else tidy(as_text(value, column)) or None
    return group


class Fields:
    """A row seen by role. `columns` maps a role to the user's name for it."""

    def __init__(
        self, row: Row, columns: dict[str, str], training: bool, rolls_out: bool = False, predicts: bool = False
    ) -> None:
        self.source_row = row
        self.columns = columns | row.columns
        self.training = training
        self.is_only_trained = training and not rolls_out  # Then it needs a target, and no prompt or reference.
        self.predicts = predicts  # Then its target is not looked at.
        self.serves_other_rows = False  # Then it is not lost, though it gives no example of its own.
        self.signs: set[str] = set()
        self.read: set[str] = set()  # The columns whose values were asked for.

    @property
    def row(self) -> dict[str, Any]:
        """Every column, as the file has it."""
        return self.source_row.data

    def column(self, role: str) -> str | None:
        name = self.columns.get(role, role)
        if name in self.row or ("." in name and find_value(self.row, name, _ABSENT) is not _ABSENT):
            return name
        found = _by_simple_name(tuple(self.row)).get(simplify(name))
        if found is None and name == role and kind_of_file(self.row.get("file_name")) == role:
            return "file_name"  # As in the metadata of an imagefolder or an audiofolder.
        return found

    def note_number(self, label: str, count: int) -> None:
        """For a label that is an index among `count`. All rows together show whether the file counts from 1."""
        if label in ("0", str(count)):
            self.signs.add(HAS_A_ZERO if label == "0" else IS_ONE_PAST_THE_END)

    def note(self, *texts: str) -> None:
        """Say something about this row that is no error. Each text is shown once, with its number of rows."""
        self.source_row.notes += [text for text in dict.fromkeys(texts) if text not in self.source_row.notes]

    def has(self, role: str) -> bool:
        return self.column(role) is not None

    def get(self, role: str) -> Any:
        """The value of an optional role; None if it is absent, null or an empty cell."""
        value = self.value(role) if self.has(role) else None
        return None if value == "" else value

    def value(self, role: str) -> Any:
        if (column := self.column(role)) is None:
            raise self.missing(role)
        self.read.update((column, column.partition(".")[0]))
        return self.row[column] if column in self.row else find_value(self.row, column)

    def class_names(self, role: str) -> list[str] | None:
        """What the numbers in this column stand for, if the data set says."""
        return self.source_row.class_names.get(self.column(role) or "")

    def text(self, role: str) -> str:
        return as_text(self.value(role), self.column(role) or role)

    def number(self, role: str) -> float:
        """A table's cells are text, so the spelling of a number serves too."""
        with suppress(ValueError):
            if math.isfinite(number := float(self.text(role))):
                return number
        raise UserError(f"'{self.column(role)}' must be a number, such as 0.5, but is '{self.text(role)[:40]}'.")

    def items(self, role: str) -> list[Any]:
        return as_list(self.value(role), self.column(role) or role)

    def texts(self, role: str) -> list[str]:
        """An optional role that holds a text, or a list of them."""
        if (value := self.get(role)) is None:
            return []
        parsed = _parsed(value) if isinstance(value, str) and value.startswith("[") else value
        return [as_text(item, self.column(role) or role) for item in (parsed if isinstance(parsed, list) else [value])]

    def has_target(self, role: str) -> bool:
        """False for an evaluation row that is only to be predicted. A misspelt column is not taken for that."""
        if self.predicts:
            self.read.add(self.column(role) or role)
            return False
        if self.has(role):
            if not self.training and isinstance(value := self.value(role), str) and not value.strip():
                self.note(BLANK_TARGET)
            return True
        if self.is_only_trained or self._nearest(role, cutoff=0.8):
            raise self.missing(role)
        return False

    def missing(self, *roles: str, expected: str = "") -> UserError:
        absent = [role for role in roles if not self.has(role)]
        names = " or ".join(f"'{self.columns.get(role, role)}'" for role in absent)
        if mapped := [role for role in absent if self.columns.get(role, role) != role]:
            names += f" (the config's name for {' and '.join(mapped)})"
        mapping = ", ".join(f"{role}: {self._nearest(role, cutoff=0.7) or 'YOUR_COLUMN'}" for role in absent)
        is_nested = any(isinstance(value, dict | list) for value in self.row.values())
        advice = "A dotted path such as a.b.0 reaches into a column. " if is_nested else ""
        return UserError(
            f"no column {names}. {expected}The columns found are: {', '.join(self.row) or 'none'}. "
            f"Name yours with data.columns: {{{mapping}}}. "
            + (self.source_row.advice or advice + "The source's `map` can reshape a row.")
        )

    def _nearest(self, role: str, cutoff: float) -> str | None:
        columns = [column for column in self.row if not column.startswith("system")]
        return next(iter(difflib.get_close_matches(self.columns.get(role, role), columns, 1, cutoff)), None)


def read_column(rows: Iterable[Row], role: str, columns: dict[str, str]) -> Iterator[str]:
    """Each row's text in one role, as for a file that task_options names."""
    for row in rows:
        try:
            if row.problem:
                raise UserError(row.problem)
            yield Fields(row, columns, training=False).text(role)
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None
