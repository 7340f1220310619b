"""A query with its right and wrong passages, in the layouts that retrieval data comes in."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from plainloop.data.fields import Fields, as_text, find_value, in_cell, simplify
from plainloop.data.rows import RowSource
from plainloop.errors import UserError

PASSAGE_ROLES = ("query", "positive", "negatives", "label", "text")  # `text` is a passage alone.
# The columns that play a role if none has its name. Several may, as in negative_1 and negative_2.
_OTHER_NAMES = {
    "query": re.compile(r"anchor|question"),
    "positive": re.compile(r"pos|positives|positive_(passages|ctxs|\d+)|passage|document"),
    "negatives": re.compile(r"(hard_)?(neg|negatives?)(_?\d+|_passages|_ctxs)?"),
}
_IS_A_MATCH = dict.fromkeys(["true", "yes", "relevant"], True) | dict.fromkeys(["false", "no", "irrelevant"], False)


@dataclass
class Passages:
    query: str
    positives: list[str]
    negatives: list[str]
    key: int = 0  # For `Judgements.positives_of`.


def columns_of(fields: Fields, role: str) -> list[str]:
    own = [column] if (column := fields.column(role)) else []
    if fields.columns.get(role, role) != role or (own and role != "negatives"):
        return own
    names = {column: re.sub(r"[\s-]+", "_", simplify(column)) for column in fields.row}
    others = sorted((column for column in names if _OTHER_NAMES[role].fullmatch(names[column])), key=names.__getitem__)
    return list(dict.fromkeys([*own, *others]))


def read_query(fields: Fields) -> str:
    if not (columns := columns_of(fields, "query")):
        raise fields.missing("query")
    fields.read.update((columns[0], columns[0].partition(".")[0]))
    return as_text(find_value(fields.row, columns[0]), columns[0])


def read_passages(fields: Fields) -> Passages:
    """Of this row alone. Where its `label` is 0, its passage is a wrong one."""
    query, positives, negatives = read_query(fields), _texts(fields, "positive"), _texts(fields, "negatives")
    if not columns_of(fields, "positive"):
        if not (fields.has("text") and fields.has("label")):
            raise fields.missing("positive")
        positives = [fields.text("text")]
    if not (positives and all(text.strip() for text in (query, *positives))):
        raise UserError("a text is empty. Fill it in or remove the row.")
    if _is_a_match(fields):
        return Passages(query, positives, [text for text in negatives if text not in positives])
    return Passages(query, [], positives + negatives)


def read_candidates(fields: Fields) -> list[str]:
    """To predict: the row's `text`, or else all its passages, the positives first."""
    if fields.has("text"):
        return fields.texts("text") or [fields.text("text")]
    if not (passages := _texts(fields, "positive") + _texts(fields, "negatives")):
        raise fields.missing("text")
    return passages


def read_one_text(fields: Fields) -> tuple[str, str]:
    """To embed: the row's query, or else its one passage; and which of "query" and "document" that is."""
    has_query = bool(columns_of(fields, "query"))
    [text, *others] = [read_query(fields)] if has_query else read_candidates(fields)
    if others or not text.strip():
        raise UserError("a row needs one text to embed. Fill it in or remove the row.")
    if has_query and (fields.has("text") or columns_of(fields, "positive")):
        fields.note("the vector is the query's. To embed a passage, give a row that has no query")
    return text, "query" if has_query else "document"


def _texts(fields: Fields, role: str) -> list[str]:
    texts = []
    for column in columns_of(fields, role):
        fields.read.update((column, column.partition(".")[0]))
        value = find_value(fields.row, column)
        if isinstance(value, str) and value.startswith("[") and isinstance(listed := in_cell(value), list):
            value = listed
        texts += [_text(item, column) for item in (value if isinstance(value, list) else [value]) if item is not None]
    return list(dict.fromkeys(text for text in texts if text.strip()))


def _text(passage: Any, column: str) -> str:
    if isinstance(passage, dict) and "text" in passage:  # As in DPR's and Tevatron's files.
        return " ".join(as_text(passage[key], column) for key in ("title", "text") if passage.get(key))
    return as_text(passage, column)


def _is_a_match(fields: Fields) -> bool:
    """A label that is a word, such as a topic, says nothing of that."""
    if (said := _said_by_label(fields)) is not None:
        return said
    label = simplify(str(fields.get("label")))
    if re.fullmatch(r"[-+\d.e\[\], ]+|entailment|neutral|contradiction", label):
        raise _bad_label(fields)
    if role := next((role for role in ("label", "score") if fields.get(role) is not None), None):
        fields.note(f"every passage counts as right, whatever its '{role}'. A `map` can make a `label` of 0 or 1")
    return True


def _said_by_label(fields: Fields) -> bool | None:
    if fields.get("label") is None:
        return None
    label, names = str(fields.get("label")), fields.class_names("label")
    if names and not re.match("no|0|neg|ir|false", names[0].lower()):
        return None
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(label))
    return _IS_A_MATCH.get(simplify(label))


def _bad_label(fields: Fields) -> UserError:
    return UserError(
        f"'{fields.column('label')}' is '{str(fields.get('label') or '')[:20]}', and must be 1 for a passage that fits "
        "its query, or 0 for one that does not. Give it those values, or remove it, with the source's `map`."
    )


class Judgements:
    """What all rows of a set say about each query that has several."""

    def __init__(self, sources: list[RowSource], columns: dict[str, str], has_training: bool) -> None:
        """The training source comes first. A stream is not read."""
        self.lacks_negatives = False  # In all training rows.
        self._with_zeros: set[int] = set()  # The sets in which a row is labelled 0.
        self._right: dict[int, dict[str, None]] = defaultdict(dict)
        self._wrong: dict[int, dict[str, None]] = defaultdict(dict)
        for number, source in enumerate(sources):
            if not source.streamed:
                self._study(source, columns, training=has_training and number == 0)

    def _study(self, source: RowSource, columns: dict[str, str], training: bool) -> None:
        """Only the repeated queries' texts are kept, which takes a second pass."""
        seen, repeated, has_negatives = set[int](), set[int](), False
        for fields, own in _readable(source, columns, training):
            key = _key(fields, own.query)
            (repeated if key in seen else seen).add(key)
            if not own.positives:
                self._with_zeros.add(_key(fields, ""))
            has_negatives |= bool(own.negatives)
        self.lacks_negatives |= training and bool(seen) and not has_negatives
        for fields, own in _readable(source, columns, training) if repeated else ():
            if (key := _key(fields, own.query)) in repeated:
                self._right[key] |= dict.fromkeys(own.positives)
                self._wrong[key] |= dict.fromkeys([] if own.positives else own.negatives)

    def read_alone(self, fields: Fields) -> Passages:
        """Beside rows that are labelled 0, a label that says neither is a fault."""
        if fields.column("label") and _said_by_label(fields) is None and _key(fields, "") in self._with_zeros:
            raise _bad_label(fields)
        return read_passages(fields)

    def read(self, fields: Fields) -> Passages:
        """A row's negatives include the passages of its query's rows that are labelled 0."""
        own = self.read_alone(fields)
        key = _key(fields, own.query)
        if not own.positives:
            fields.serves_other_rows = bool(self._right.get(key))
            fields.note(
                f"'{fields.column('label')}' is 0, so the passage is only a negative for its query's other rows"
            )
            return own
        wrong = dict.fromkeys([*own.negatives, *self._wrong.get(key, ())])
        right = self._right.get(key, {})
        return Passages(own.query, own.positives, [text for text in wrong if text not in right], key)

    def positives_of(self, key: int) -> list[str]:
        """Those of all its rows; none if the query has only one."""
        return list(self._right.get(key, ()))


def _readable(source: RowSource, columns: dict[str, str], training: bool) -> Iterator[tuple[Fields, Passages]]:
    for row in source:
        with suppress(UserError):  # Encoding reports it.
            fields = Fields(row, columns, training)
            yield fields, read_passages(fields)


def _key(fields: Fields, query: str) -> int:
    """Each evaluation file stands by itself."""
    file = "" if fields.training else fields.source_row.where.rpartition(", ")[0]
    return xxhash.xxh3_64_intdigest(repr((fields.training, file, query)).encode(errors="replace"))
