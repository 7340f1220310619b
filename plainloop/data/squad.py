"""SQuAD's own layout, in which an article holds paragraphs, and a paragraph holds questions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from plainloop.data.rows import Row


def questions_in(row: Row) -> Iterator[Row]:
    """A row for each question, with its paragraph's and its article's columns. Any other row stays as it is."""
    questions = [
        _without(row.data, "paragraphs", "qas") | _without(paragraph, "qas") | question
        for paragraph in _objects(row.data.get("paragraphs")) or [row.data]
        if "context" in paragraph
        for question in _objects(paragraph.get("qas"))
    ]
    for number, question in enumerate(questions, 1):
        yield replace(row, where=f"{row.where} (question {number})", data=question, notes=[])
    if not questions:
        yield row


def _objects(value: Any) -> list[dict[str, Any]]:
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
