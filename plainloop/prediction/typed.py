"""Answer each line that is typed. A chat model keeps the conversation."""

import json
import sys
from typing import Any

from plainloop.console import printable, say
from plainloop.data.rows import Row
from plainloop.prediction.answers import Question, ScoreRows, answer
from plainloop.text import transcript

_TYPED_ROLES = ("prompt", "source", "audio", "query", "text", "image")  # The first that the task has.


def answer_typed(task: Any, score_rows: ScoreRows) -> None:
    role = next((role for role in _TYPED_ROLES if role in task.roles), None)
    is_chat = "messages" in task.roles and task.chat.has_template
    if is_chat:
        say("Type a message. An empty line starts a new conversation. Ctrl-D ends.")
    elif role in ("audio", "image"):
        say(f"Type the {role}'s path. Ctrl-D ends.")
    elif role:
        say(f"Type the {role}. Ctrl-D ends.")
    else:
        say(f"Type a row as JSON, with {', '.join(task.roles)}. Ctrl-D ends.")

    messages: list[dict[str, Any]] = []
    while (line := _read_line()) is not None:
        if not line.strip():
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": line}]
        if is_chat:
            row = Row("what was typed", {"messages": asked})
        else:
            row = Row("what was typed", {role: line} if role else _parsed(line))
        [found] = answer(task, [Question(row, [row])], score_rows)
        for line in transcript(found.get("messages", [])[len(asked) : -1]):
            say(printable(f"  {line}"))
        if is_chat and "error" not in found:
            messages = found.get("messages") or [*asked, {"role": "assistant", "content": found["prediction"]}]
        say(_as_text(found))


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _parsed(line: str) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}


def _as_text(found: dict[str, Any]) -> str:
    if "error" in found:
        return printable(f"Error: {found['error']}")
    prediction = found["prediction"]
    text = prediction if isinstance(prediction, str) else json.dumps(prediction, ensure_ascii=False)
    text = "\n".join(printable(line.expandtabs()) for line in text.split("\n"))
    if isinstance(found.get("confidence"), float):
        text += f" ({found['confidence']:.0%} sure)"
    if found.get("cut_off"):
        text += " [cut off]" if "messages" in found else " [cut off at eval.generate.max_new_tokens]"
    return text
