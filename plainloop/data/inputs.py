"""What a row asks, without its answer. Rows that ask the same must not be both trained on and evaluated."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from plainloop.data.fields import Fields, as_list, find_value, kind_of_file
from plainloop.data.passages import columns_of
from plainloop.data.rows import Row
from plainloop.errors import UserError
from plainloop.hashes import digest

_ANSWERS = "completion output target label tags references score answers positive negatives chosen rejected"
_NO_INPUTS = {*_ANSWERS.split(), "tools", "functions", "weight"}
_CHATS = ("messages", "conversations", "prompt", "chosen")


def input_of(row: Row, known_columns: list[str], columns: dict[str, str]) -> str:
    """A digest. It is the same for a `prompt` and for `messages` of that one question."""
    fields = Fields(row, columns, training=False)
    roles = known_columns[: len(known_columns) - len(columns)]
    if "query" in roles:
        names = columns_of(fields, "query")[:1]
        return digest([find_value(row.data, name) for name in names] or row.data)
    texts = sorted(text for role in _input_roles(fields, roles) for text in _texts(fields, role) if text)
    return digest(texts or row.data)


def _input_roles(fields: Fields, roles: list[str]) -> list[str]:
    present = [role for role in roles if fields.get(role) is not None]
    inputs = [role for role in present if role not in _NO_INPUTS]
    if "text" in inputs and {"audio", "image"} & set(inputs):  # It is a transcript or a caption.
        inputs.remove("text")
    if "chosen" in present and not {"prompt", "messages", "conversations", "instruction"} & set(inputs):
        inputs.append("chosen")  # It holds the prompt.
    return inputs


def _texts(fields: Fields, role: str) -> Iterator[str]:
    value = fields.value(role)
    if role in _CHATS and (isinstance(value, list) or str(value).startswith("[")):
        with suppress(UserError):
            value = [_said(message) for message in _up_to_the_answer(as_list(value, role))]
    if role == "chosen" and isinstance(value, str):
        value = value.rpartition("Assistant:")[0] or value
    is_in_order = isinstance(value, list) and role not in _CHATS
    for part in value if isinstance(value, list) and not is_in_order else [value]:
        if kind_of_file(part):
            yield os.path.normpath(os.path.join(fields.source_row.folder, part))
        else:
            yield part.strip() if isinstance(part, str) else digest(part)
    if role == "audio":  # Rows may be parts of one recording.
        yield from (f"{name} {fields.row[name]}" for name in ("offset", "start") if name in fields.row)


def _up_to_the_answer(messages: list[Any]) -> list[Any]:
    last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
    is_an_answer = str(last.get("role") or last.get("from")).lower() in ("assistant", "gpt", "model")
    return messages[:-1] if is_an_answer else messages


def _said(message: Any) -> Any:
    return message.get("content") or message.get("value") or "" if isinstance(message, dict) else message
