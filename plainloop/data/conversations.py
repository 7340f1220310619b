"""Bring the common shapes of chat data to one: a list of messages with text content."""

import re
from contextlib import suppress
from typing import Any

from plainloop.data.fields import Fields, as_list, as_text, find_value, simplify
from plainloop.data.rows import parse_json
from plainloop.errors import UserError, choices

Message = dict[str, Any]
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_call": "assistant",
    "tool_call": "assistant",
    "function_response": "tool",
    "tool_response": "tool",
}
PLAIN = "_plain"  # A first message with this key is text to go on from, with no chat template.
STARTED = "_started"  # A message with this key is followed by an answer that begins with its value.
_LISTED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_PAIR = (
    "the row is a preference pair, with no one answer. To learn from pairs, see configs/dpo.yaml. To train on the "
    "chosen answers alone, set data.columns: {completion: chosen}, or {messages: chosen} if they are whole chats."
)


def read_conversation(fields: Fields, needs_answer: bool = True) -> list[Message] | None:
    """The row's messages, or None for a plain `text` row. Answers that must not be trained on get weight 0."""
    shapes = ("messages", "conversations", "prompt", "instruction", "text")
    present = [role for role in shapes if fields.has(role)]
    # A role that the user named wins; then one with a value, as a table that mixes shapes has every column.
    named = set(fields.columns)
    if "completion" in named and "messages" not in named:
        named.add("prompt")
    shape = min(present, key=lambda role: (role not in named, fields.get(role) is None), default=None)
    if shape == "text" and "text" not in fields.columns and (fields.has("completion") or "prompt" in fields.columns):
        shape = None
    is_pair = fields.has("chosen") and fields.has("rejected")
    if shape is None and is_pair:
        raise UserError(_PAIR)
    if shape is None and not fields.is_only_trained and (fields.training or fields.predicts):
        raise fields.missing("prompt", expected="A row needs messages or a prompt. ")
    if shape is None:
        expected = "A row needs messages, prompt + completion, prompt + choices + label, or text. "
        raise fields.missing("prompt", "completion", expected=expected)
    if shape == "text" and fields.predicts:
        return with_system(fields, read_turns(fields, shape, "user"))
    if shape == "text":
        return None
    if shape in ("messages", "conversations"):
        messages = read_turns(fields, shape, None)
        messages = _with_answer(fields, messages)
    else:
        asked = read_instruction(fields) if shape == "instruction" else read_turns(fields, shape, "user")
        messages = [message | {"weight": 0} for message in asked]
        answer = "output" if shape == "instruction" and not fields.has("completion") else "completion"
        messages = _history(fields) + messages
        turns = []
        if (fields.has(answer) or (needs_answer and not is_pair)) and fields.has_target(answer):
            turns = read_turns(fields, answer, "assistant")
        if [message | {"weight": 0} for message in turns[: len(messages)]] == messages:  # It is the whole conversation.
            messages += turns[len(messages) :]
        else:
            messages = before_answers(messages, turns[:1]) + turns
    if is_pair and messages[-1]["role"] != "assistant" and not fields.predicts:
        raise UserError(_PAIR)
    if any(message.get("weight", 1) not in (0, 1) for message in messages):
        fields.note("a message's weight is neither 0 nor 1, and counts as 1")
    return with_system(fields, messages)


def before_answers(prompt: list[Message], answers: list[Message]) -> list[Message]:
    """If a prompt's last turn is the assistant's, that is the start of the answer; or a copy of one, and left out."""
    *earlier, last = prompt
    if not earlier or last["role"] != "assistant" or last.get("tool_calls") or earlier[-1]["role"] == "assistant":
        return prompt
    if any(answer["role"] != "assistant" for answer in answers):
        return prompt
    if not last["content"] or last["content"].strip() in [answer["content"].strip() for answer in answers]:
        return earlier
    return [*earlier[:-1], earlier[-1] | {STARTED: last["content"]}]


def with_whole_answers(messages: list[Message]) -> list[Message]:
    """Each answer that was started in its prompt gets that start."""
    whole, start = [], ""
    for message in messages:
        own = {key: value for key, value in message.items() if key != STARTED}
        whole.append(own | {"content": start + own["content"]} if start else own)
        start = message.get(STARTED, "")
    return whole


def _with_answer(fields: Fields, messages: list[Message]) -> list[Message]:
    """A chat that ends with a question is the prompt for the row's answer, if that stands in a column."""
    role = next((role for role in ("completion", "output") if fields.get(role) is not None), None)
    if role is None or not fields.has_target(role):
        return messages
    if messages[-1]["role"] != "assistant":
        return [message | {"weight": 0} for message in messages] + read_turns(fields, role, "assistant")
    if isinstance(answer := fields.value(role), str) and answer.strip() != messages[-1]["content"].strip():
        fields.note(f"the chat ends with an answer of its own, so '{fields.column(role)}' is not used")
    return messages


def read_instruction(fields: Fields) -> list[Message]:
    """Alpaca's, with its `input`."""
    messages = read_turns(fields, "instruction", "user")
    if fields.get("input") is not None:
        messages[-1]["content"] += "\n\n" + fields.text("input")
    return messages


def ends_in_a_question(fields: Fields) -> bool:
    """For a row with messages. Their content is not read, so that it may hold pictures."""
    role = "messages" if fields.get("messages") is not None else "conversations"
    with suppress(UserError, LookupError, AttributeError):
        last = fields.items(role)[-1]
        return ROLES[simplify(str(last.get("role") or last.get("from")))] != "assistant"
    return False


def read_tools(fields: Fields) -> list[Any] | None:
    """In the shape that templates expect. OpenAI's older `functions`, and ShareGPT's tools, lack its outer object."""
    role = next((role for role in ("tools", "functions") if fields.get(role)), None)
    if role is None or (role == "functions" and not str(fields.get(role)).startswith("[{")):
        return None
    tools = _as_written(fields, fields.items(role))
    if role == "functions" or fields.has("conversations"):
        tools = [{"type": "function", "function": t} if isinstance(t, dict) and "name" in t else t for t in tools]
    return tools or None


def _history(fields: Fields) -> list[Message]:
    """Alpaca's earlier turns: pairs of a question and its answer. A column of that name with other text is left."""
    if not fields.has("history"):
        return []
    with suppress(UserError):
        turns = as_list(find_value(fields.row, fields.column("history") or ""), "history")
        if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
            turns = [
                {"role": r, "content": text}
                for pair in turns
                for r, text in zip(("user", "assistant"), pair, strict=True)
            ]
        if turns and (messages := read_messages(turns, "history")) and fields.get("history"):
            return messages
    return []


def _as_written(fields: Fields, value: Any) -> Any:
    """Without the keys that Arrow has added."""
    if not fields.source_row.from_arrow or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_as_written(fields, item) for item in value]
    return {key: _as_written(fields, item) for key, item in value.items() if item is not None}


def split_thought(message: Message) -> tuple[str | None, str]:
    """An answer's thought, from its own key or from <think> tags at its start, and the rest of its text."""
    thought, content = next((message[key] for key in THOUGHT_KEYS if message.get(key)), None), message["content"]
    if (
        thought is None
        and isinstance(content, str)
        and (inline := re.match(r"(?s)\s*<think>(.*?)</think>\s*", content))
    ):
        return inline[1].strip(), content[inline.end() :]
    return None if thought is None else str(thought).strip(), content


def with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if fields.get("system") is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": fields.text("system")}, *messages]


def read_turns(fields: Fields, role: str, speaker: str | None) -> list[Message]:
    """A column's messages. If it may hold plain text, `speaker` says whose that is."""
    value = _as_written(fields, fields.value(role))
    if speaker and isinstance(value, str) and _LISTED_TURNS.match(value) and re.search("role|from", value):
        if fields.source_row.from_table:
            return read_messages(value, role)
        fields.note(f"'{fields.column(role)}' looks like a list of messages, but is a text, and is taken as one")
    if speaker and not isinstance(value, list) and not (isinstance(value, dict) and {"role", "from"} & set(value)):
        return [{"role": speaker, "content": fields.text(role)}]
    return read_messages([value] if isinstance(value, dict) and speaker else value, role)


def read_messages(value: Any, column: str) -> list[Message]:
    if not (messages := as_list(value, column)):
        raise UserError(f"'{column}' is an empty list. Remove the row.")
    return [_message(message, f"{column}[{position}]") for position, message in enumerate(messages)]


def _message(raw: Any, name: str) -> Message:
    if not isinstance(raw, dict) or not (raw.get("role") or raw.get("from")):
        raise UserError(f'{name} must be like {{"role": "user", "content": "..."}}.')
    message = {key: value for key, value in raw.items() if value is not None}
    role = simplify(str(message.pop("from", None) or message["role"]))
    if role not in ROLES:
        raise UserError(f"{name} has the role '{role}'. The roles are {choices(role, ROLES)}")
    if role in ("function_call", "tool_call"):  # ShareGPT: what this speaker says is a call, or a list of them.
        said = message.pop("value", None) or message.pop("content", "")
        message["tool_calls"] = (
            said if str(said).lstrip().startswith("[") else f"[{said}]" if isinstance(said, str) else [said]
        )
    if "function_call" in message:
        message.setdefault("tool_calls", [message.pop("function_call")])
    if role in ("function_call", "tool_call") or raw.get("function_call"):
        calls = as_list(message["tool_calls"], f"{name}'s call")
        message["tool_calls"] = [c if isinstance(c, dict) and "function" in c else {"function": c} for c in calls]
    if "loss_weight" in message:
        message.setdefault("weight", message.pop("loss_weight"))
    content = message.pop("value", message.get("content", "" if message.get("tool_calls") else None))
    if isinstance(content, list):
        content = "".join(_part(part, name) for part in content)
    if "tool_calls" in message:
        message["tool_calls"] = [
            _tool_call(call, name) for call in as_list(message["tool_calls"], f"{name}.tool_calls")
        ]
    return message | {"role": ROLES[role], "content": as_text(content, f"{name}.content")}


def _part(part: Any, name: str) -> str:
    if isinstance(part, dict) and "text" not in str(part.get("type", "text")):
        raise UserError(f"{name} has a part of type '{part['type']}'. For pictures and clips, see task: multimodal.")
    return as_text(
        next((part[k] for k in ("text", "value", "content") if part.get(k) is not None), None)
        if isinstance(part, dict)
        else part,
        f"{name}.content",
    )


def _tool_call(call: Any, name: str) -> Any:
    """In OpenAI's shape, but with the arguments as an object where it stores a JSON string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'{name} has a tool call that is not like {{"name": "...", "arguments": {{...}}}}.')
    try:
        arguments = function.get("arguments") or {}
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise UserError(f"{name} has a tool call whose arguments are not valid JSON. Mend them.") from None
    # A call that is written flat keeps its keys, for a template that looks for them there.
    flat = {} if "function" in call else {"arguments": arguments}
    return {"type": "function"} | call | flat | {"function": function | {"arguments": arguments}}
