"""Rules for text that reading data, the tasks, the metrics and the report all share."""

import json
import re
import unicodedata
from typing import Any

# Scripts written without spaces count each character, with its marks, as a word.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*"


def tidy(name: str) -> str:
    """Groups and labels match whatever their surrounding spaces, and however their accents are stored."""
    return unicodedata.normalize("NFC", name.strip())


# In a prediction or a reference, each tool call is a line: this mark, the name, and the arguments as JSON.
CALL_MARK = "[call] "


def call_line(name: str, arguments: Any) -> str:
    return f"{CALL_MARK}{name} {json.dumps(arguments, sort_keys=True, ensure_ascii=False)}"


def transcript(messages: list[dict[str, Any]]) -> list[str]:
    """A line for each message and each call, for people to read."""
    lines = []
    for message in messages:
        lines += [f"{message['role']}: {message['content']}"] if message["content"] else []
        for call in message.get("tool_calls", []):
            lines.append(call_line(call["function"]["name"], call["function"]["arguments"]))
    return lines


def matches(pattern: str, text: str) -> list[str]:
    """Of each match, its last group. One that stands between braces reaches to the brace that closes the first."""
    found = [_last_group(match) for match in re.finditer(pattern, text)]
    return found[:1] + list(filter(None, found[1:]))  # A pattern such as (.*) also matches the nothing at the end.


def _last_group(match: re.Match[str]) -> str:
    start, end = match.span(match.lastindex or 0)
    text = match.string
    is_in_braces = match.start() < start and end < match.end() and (text[start - 1], text[end]) == ("{", "}")
    return (is_in_braces and inside_braces(text, start)) or text[start:end]


def inside_braces(text: str, start: int) -> str | None:
    """What stands from `start`, just after a {, up to its }. None if it has none."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return None
