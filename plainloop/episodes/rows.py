"""What episodes need of a config, a chat template and a row. All of it is checked before the model loads."""

from typing import Any

from plainloop.config import RunConfig
from plainloop.data.conversations import Message
from plainloop.data.fields import Fields
from plainloop.episodes.tools import describe_tools
from plainloop.errors import UserError
from plainloop.imports import import_named
from plainloop.models.replies import Replies
from plainloop.models.template import THOUGHT


def tools_of_episodes(config: RunConfig, replies: Replies) -> list[dict[str, Any]]:
    """The schemas of eval.tools. With eval.respond alone, there are none."""
    if hasattr(replies.chat, "processor"):
        raise UserError("eval.tools and eval.respond are for text alone. Use task: causal_lm.")
    if config.eval.respond:
        import_named(config.eval.respond, "eval.respond", config.given)
    if tools := describe_tools(config):
        _check_template(replies, tools)
    elif not replies.chat.has_template:
        raise UserError("eval.respond needs a chat template. Set model.chat_template.")
    return tools


def offered_tools(of_the_row: list[Any] | None, schemas: list[dict[str, Any]], fields: Fields) -> list[Any] | None:
    """A row may list some of the tools, in its own words. One that is only trained on may list any."""
    known = [schema["function"]["name"] for schema in schemas]
    for tool in [] if fields.is_only_trained else of_the_row or []:
        if (name := tool.get("function", tool).get("name") if isinstance(tool, dict) else tool) not in known:
            raise UserError(f"the row offers the tool '{name}', which cannot be run. Add its function to eval.tools.")
    return of_the_row or schemas or None


def up_to_the_question(messages: list[Message]) -> list[Message]:
    """Without the row's own calls and results after the user's last message, as the model is to make those."""
    questions = [number for number, message in enumerate(messages) if message["role"] == "user"]
    return messages[: questions[-1] + 1] if questions else messages


def _check_template(replies: Replies, tools: list[dict[str, Any]]) -> None:
    """It must write a call so that it can be read back, and show the model the result."""
    chat, name = replies.chat, tools[0]["function"]["name"]
    remedy = "Set model.chat_template to one that does, such as samples/tools/template.jinja."
    if not chat.has_template or not chat.template.writes_calls:
        raise UserError(f"eval.tools: the chat template writes no tool calls. {remedy}")
    call = {"id": "callzq123", "type": "function", "function": {"name": name, "arguments": {"key": "value"}}}
    turns: list[Message] = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    prompt, written = chat.answer(turns, tools, [])
    reply = replies.read(prompt, replies.without_stop(written), may_call=True)
    if not reply or replies.calls_in(reply[1])[1] != [(name, {"key": "value"})]:
        raise UserError(f"eval.tools: the chat template's calls have no form that we can read. {remedy}")
    result = {"role": "tool", "name": name, "tool_call_id": call["id"], "content": THOUGHT}
    if THOUGHT not in chat.render([*turns, result], tools, as_prompt=True):
        raise UserError(f"eval.tools: the chat template does not show a tool's result. {remedy}")
