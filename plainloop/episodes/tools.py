"""eval.tools: plain functions that the model may call. Whatever goes wrong in a call becomes a message to the model."""

import inspect
import json
import threading
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from plainloop.config import RunConfig
from plainloop.errors import UserError, brief
from plainloop.imports import import_named
from plainloop.models.chat import Chat
from plainloop.waiting import async_calls_are_blocked, call, start

MALFORMED = "malformed_call"  # In the messages, the name of a call that could not be read.
_CONVERTING = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False
    was_cut: bool = False


def load_tools(config: RunConfig) -> dict[str, Callable[..., Any]]:
    tools: dict[str, Callable[..., Any]] = {}
    for path in config.eval.tools:
        function = import_named(path, "eval.tools", config.given)
        if not inspect.isroutine(function) or function.__name__ in tools:
            raise UserError(f"eval.tools: '{path}' must be a function, with a name that no other tool has.")
        tools[function.__name__] = function
    return tools


def describe_tools(config: RunConfig) -> list[dict[str, Any]]:
    """Their schemas, for the chat template."""
    try:
        return [get_json_schema(function) for function in load_tools(config).values()]
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(
            f"eval.tools: a tool needs a type for each parameter, and a docstring with an Args section. {brief(error)}"
        ) from None


class Toolbox:
    def __init__(self, config: RunConfig, chat: Chat) -> None:
        self.options, self.chat = config.eval, chat
        self.functions = {name: validate_call(config=_CONVERTING)(own) for name, own in load_tools(config).items()}
        self.places = threading.Semaphore(config.eval.concurrency)

    def run(self, name: str, arguments: Any) -> ToolResult:
        """From any thread. A call that is given up on goes on in its own, and its result is dropped."""
        if name == MALFORMED or not isinstance(arguments, dict):
            return self._result("Error: the call is malformed.", failed=True)
        if name not in self.functions:
            return self._result(f"Error: there is no tool {name}. There are: {', '.join(self.functions)}.", failed=True)
        with self.places:
            future = start(partial(call, self.functions[name], **arguments))
            wait([future], self.options.tool_seconds)
        if not future.done() and inspect.iscoroutinefunction(self.functions[name]) and async_calls_are_blocked():
            raise UserError(
                f"eval.tools: {name} gave no result, as an `async def` function waits without `await`, as time.sleep "
                "and requests do. That holds up all other calls. Make it a plain `def`."
            )
        if not future.done():
            return self._result(f"Error: {name} gave no result in {self.options.tool_seconds:g} s.", failed=True)
        if error := future.exception():
            return self._result(f"Error: {_described(error)}", failed=True)
        value = future.result()
        return self._result(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))

    def _result(self, text: str, failed: bool = False) -> ToolResult:
        """It stays text: a space goes into anything that would be a token of the template, and could forge a turn."""
        tokenizer, most = self.chat.tokenizer, self.options.max_result_tokens
        start = text[: 100 * most].encode(errors="replace").decode()
        start = self.chat.template.added_token.sub(_apart, start)
        ids = self.chat.ids_of(start)
        if len(ids) <= most and len(text) <= 100 * most:
            return ToolResult(start, failed)
        return ToolResult(tokenizer.decode(ids[:most]) + " [cut]", failed, was_cut=True)


def _apart(token: Any) -> str:
    is_markup = token[0].startswith(("<", "["))
    return f"{token[0][0]} {token[0][1:]}" if is_markup else token[0]


def _described(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, part['loc']))}: {part['msg']}" for part in error.errors())
    return f"{type(error).__name__}: {brief(error)}"
