"""A question's `answers`, and where the first of them stands in its `context`."""

from contextlib import suppress
from typing import Any

from plainloop.data.fields import Fields, as_list, as_text, in_cell
from plainloop.errors import UserError


def read_answers(fields: Fields) -> tuple[list[str], tuple[int, int] | None]:
    """The accepted texts, and the start and end of the first that has a place, in characters.

    No text means that the context has no answer. Only training needs a place.
    """
    context, answers = fields.text("context"), _answers(fields)
    texts = [text.strip() for text, _ in answers]
    for text, start in answers:
        if start is None and context.count(text) == 1:
            start = context.index(text)
        if start is None:
            continue
        if not context.startswith(text, start):
            raise UserError(f"the answer '{text[:40]}' does not stand at character {start} of the context. Mend it.")
        return texts, (start + len(text) - len(text.lstrip()), start + len(text.rstrip()))
    if texts and fields.training:
        raise UserError(
            f"the answer '{texts[0][:40]}' is {context.count(texts[0])} times in the context. Give answer_start, with "
            "the source's `map` if another column has it."
        )
    return texts, None


def has_no_answer(fields: Fields) -> bool:
    with suppress(UserError):
        return not _answers(fields)
    return False


def _answers(fields: Fields) -> list[tuple[str, int | None]]:
    """From SQuAD's {text, answer_start} of lists, its own list of such objects, or bare texts."""
    value = fields.value("answers")
    if isinstance(value, str) and value.startswith(("{", "[")):  # A table's cell.
        value = in_cell(value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = as_list(value.get("answer_start") or [None] * len(value["text"]), "answer_start")
        if len(starts) != len(value["text"]):
            raise UserError("'answers' must have an answer_start for each text.")
        pairs = list(zip(value["text"], starts, strict=True))
    else:
        items = value if isinstance(value, list) else [value]
        beside = fields.row.get("answer_start") if len(items) == 1 else None
        pairs = [
            (one.get("text"), one.get("answer_start")) if isinstance(one, dict) else (one, beside) for one in items
        ]
    pairs = [(as_text(text, "answers"), start) for text, start in pairs]
    return [(text, _start(start)) for text, start in pairs if text.strip()]


def _start(value: Any) -> int | None:
    """30, 30.0 and "30" are one place. -1 stands for none."""
    if value is None or value == "":
        return None
    with suppress(TypeError, ValueError):
        if (number := float(value)).is_integer():
            return int(number) if number >= 0 else None
    raise UserError(f"answer_start must be a whole number, and is {str(value)[:40]!r}.")
