"""Find a row's pictures and clips, in its columns or among its messages' parts, and put each in its place."""

import copy
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plainloop.data.conversations import Message, read_conversation, with_system
from plainloop.data.fields import Fields, as_list
from plainloop.errors import UserError

# A path, or the file's bytes as {"base64": ...}; or a part of a clip, as {"of": File, "offset": ..., "duration": ...}.
File = str | dict[str, Any]
ROLES = {"image": "image", "images": "image", "audio": "audio", "audios": "audio"}
_PART_TYPES = {form.format(kind): kind for kind in ("image", "audio") for form in ("{}", "{}_url", "input_{}")}
_PART_KEYS = ("image", "image_url", "audio", "audio_url", "input_audio", "url", "path", "base64", "data", "value")
_ASKING = ("prompt", "instruction", "messages", "conversations")
_MARK = "\ufdd0"  # Unicode keeps it for a program's own use.


def find_file(value: Any, folder: str, name: str) -> File:
    if isinstance(value, dict):  # How hub data sets, Parquet and chat APIs hold one.
        if isinstance(value.get("bytes"), dict):
            return dict(value["bytes"])
        if isinstance(content := value.get("base64") or value.get("data") or value.get("bytes"), str):
            return {"base64": content}
        value = value.get("path") or value.get("url")
    if not isinstance(value, str) or not value:
        raise UserError(f"'{name}' must be the path of a file, or its bytes.")
    if inline := re.match(r"data:[^,]*;base64,|(?=(/9j/|iVBORw|R0lGOD|UklGR|ZkxhQ)[\w+/=\s]{40,}$)", value):  # Or bare.
        return {"base64": value[inline.end() :]}
    if re.match(r"https?://", value):
        raise UserError(f"'{name}' is an address, and nothing is downloaded. Save the file, and give its path.")
    return str(Path(folder, os.path.expanduser(value.removeprefix("file://").replace("\\", "/"))))


def segment_of(clip: File, fields: Fields) -> File:
    """The part that the row's `offset` and `duration` name, in seconds."""
    offset, duration = (None if fields.get(role) is None else fields.number(role) for role in ("offset", "duration"))
    if (offset or 0) < 0 or (duration is not None and duration <= 0):
        raise UserError("'offset' must be 0 or more, and 'duration' above 0. Both are in seconds.")
    if offset is None and fields.has("start") and fields.has("end"):
        fields.note("'start' and 'end' are not used, so the whole file is heard. Give `offset` and `duration`")
    return clip if offset is None and duration is None else {"of": clip, "offset": offset, "duration": duration}


def read_media(fields: Fields, needs_answer: bool = True) -> list[Message] | None:
    """The row's messages, or None if it has no media. A message with some has parts, and `files`: (kind, file)."""
    marked, parts = copy.copy(fields), list[tuple[str, Any]]()
    marked.source_row = replace(
        fields.source_row, data={name: _marked(cell, parts) for name, cell in fields.row.items()}
    )
    if not any((columns := _in_columns(fields)).values()) and not parts:
        return None
    messages = read_conversation(marked, needs_answer) or []
    if not any(map(marked.has, _ASKING)) and marked.has("text"):  # A caption.
        fields.note("there is no prompt, so `text` is taken as the answer to the picture or the clip alone")
        answer = [{"role": "assistant", "content": marked.text("text")}] if marked.has_target("text") else []
        messages = with_system(marked, [{"role": "user", "content": ""}, *answer])
    if not (question := next((message for message in messages if message["role"] == "user"), None)):
        raise UserError("a row with a picture or a clip needs a prompt, such as 'Describe this.', and a completion.")
    for kind, files in reversed(columns.items()):
        for message in messages if files else []:  # As LLaVA's data and LLaMA-Factory's mark the places.
            if message["role"] != "assistant":
                first, *rest = re.split(rf"\n?<{kind}>\n?", message["content"])
                message["content"] = first + "".join(_mark(parts, kind) + text for text in rest)
        placeholders = sum(parts[n] == (kind, None) for message in messages for n in _numbers(message["content"]))
        if not placeholders:
            question["content"] = "".join(_mark(parts, kind) for _ in files) + question["content"]
        elif placeholders != len(files):
            raise UserError(f"{kind}: the messages have places for {placeholders}, but the row has {len(files)}.")
    messages = [_with_parts(message, parts, columns, fields.source_row.folder) for message in messages]
    return messages if files_of(messages) else None


def files_of(messages: list[Message]) -> list[tuple[str, File]]:
    return [pair for message in messages for pair in message.get("files", [])]


def paths_in(fields: Fields) -> list[str]:
    """Of the files that a row names. Encoding reports what is wrong with them."""
    found: list[File] = []
    with suppress(UserError):
        found += [file for files in _in_columns(fields).values() for file in files]
        found += [file for _, file in files_of(read_media(fields, needs_answer=False) or [])]
    found = [file.get("of", file) if isinstance(file, dict) else file for file in found]
    return [file for file in found if isinstance(file, str)]


def _in_columns(fields: Fields) -> dict[str, list[File]]:
    found: dict[str, list[File]] = {"image": [], "audio": []}
    for role, kind in ROLES.items():
        if (value := fields.get(role)) is None and fields.has(role):
            fields.note(f"'{fields.column(role)}' is empty, so the model gets no {kind} from it")
        elif value is not None:
            if isinstance(value, str) and value.startswith("[") and value.endswith("]"):  # A table's cell.
                value = fields.items(role)
            values = value if isinstance(value, list) else [value]
            found[kind] += [find_file(one, fields.source_row.folder, role) for one in values if one is not None]
    if len(found["audio"]) == 1:
        found["audio"] = [segment_of(found["audio"][0], fields)]
    return found


def _marked(value: Any, parts: list[tuple[str, Any]]) -> Any:
    """A copy in which each picture or clip is a text part that holds its number in `parts`."""
    if isinstance(value, str) and value.startswith("[{") and re.search(r"""["']type["']""", value):
        with suppress(UserError):  # A table's cell, unless it is only a text that looks like one.
            count, parsed = len(parts), _marked(as_list(value, ""), parts)
            return parsed if len(parts) > count else value
    if isinstance(value, list):
        return [_marked(item, parts) for item in value]
    if not isinstance(value, dict) or not isinstance(value.get("content", value.get("value")), list):
        return {key: _marked(item, parts) for key, item in value.items()} if isinstance(value, dict) else value
    key, content = "content" if "content" in value else "value", []
    for part in value[key]:
        if isinstance(part, dict) and (kind := _PART_TYPES.get(str(part.get("type")))):
            held = next((part[name] for name in _PART_KEYS if part.get(name)), None)
            part = _mark(parts, kind, part if held and held in (part.get("base64"), part.get("data")) else held)
        content.append(part)
    return value | {key: content}


def _mark(parts: list[tuple[str, Any]], kind: str, held: Any = None) -> str:
    parts.append((kind, held))
    return f"{_MARK}{len(parts) - 1}{_MARK}"


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(rf"{_MARK}(\d+){_MARK}", text)]


def _with_parts(message: Message, parts: list[Any], columns: dict[str, list[File]], folder: str) -> Message:
    if len(pieces := re.split(rf"{_MARK}(\d+){_MARK}", message["content"])) == 1:
        return message
    if message["role"] == "assistant":
        raise UserError("an answer holds a picture or a clip, and the model can only write text.")
    content, files = [], []
    for position, piece in enumerate(pieces):
        if position % 2:
            kind, held = parts[int(piece)]
            files.append((kind, find_file(held, folder, kind) if held else columns[kind].pop(0)))
            content.append({"type": kind, kind: "file"})
        elif piece:
            content.append({"type": "text", "text": piece})
    return message | {"content": content, "files": files}
