"""A question's `answers`, as positions in its `context`."""

from contextlib import suppress
from typing import Any

from plainloop.data.fields import Fields, as_list, as_text, in_cell
from plainloop.errors import UserError


def read_spans(fields: Fields) -> list[tuple[int, int]]:
    """The start and end of each answer, in characters. None at all means that the context has no answer."""
    context, spans = fields.text("context"), []
    for text, start in _answers(fields):
        if start is None and context.count(text) != 1:
            raise UserError(
                f"the answer '{text[:40]}' is {context.count(text)} times in the context. Give answer_start, with "
                "the source's `map` if another column has it."
            )
        start = context.index(text) if start is None else start
        if not (isinstance(start, int) and start >= 0 and context.startswith(text, start)):
            raise UserError(f"the answer '{text[:40]}' does not stand at character {start} of the context. Mend it.")
        spans.append((start + len(text) - len(text.lstrip()), start + len(text.rstrip())))
    return spans


def has_no_answer(fields: Fields) -> bool:
    with suppress(UserError):
        return not _answers(fields)
    return False


def _answers(fields: Fields) -> list[tuple[str, Any]]:
    """From SQuAD's {text, answer_start} of lists, its own list of such objects, or bare texts."""
    value = fields.value("answers")
    if isinstance(value, str) and value.startswith(("{", "[")):  # A table's cell.
        value = in_cell(value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = as_list(value.get("answer_start", [None] * len(value["text"])), "answer_start")
        if len(starts) != len(value["text"]):
            raise UserError("'answers' must have an answer_start for each text.")
        pairs = list(zip(value["text"], starts, strict=True))
    else:
        items = value if isinstance(value, list) else [value]
        pairs = [(one.get("text"), one.get("answer_start")) if isinstance(one, dict) else (one, None) for one in items]
    pairs = [(as_text(text, "answers"), start) for text, start in pairs]
    return [(text, start) for text, start in pairs if text.strip()]
