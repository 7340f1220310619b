"""A chat template, and what it is found to want and to do when it is tried on a few made-up turns."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from plainloop.data.conversations import STARTED, THOUGHT_KEYS, Message, with_whole_answers
from plainloop.errors import UserError, brief
from plainloop.models.load import Tokenizer

# Words that no template holds, so that they can be found in what it writes.
QUESTION, ANSWER, THOUGHT, FUNCTION = "QuestionZq", "AnswerZq", "ThoughtZq", "function_zq"
_PLAIN_KEYS = {"role", "content", "weight"}
ASKED: list[Message] = [{"role": "user", "content": QUESTION}]
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
TOOL_REPLY: Message = {"role": "tool", "name": FUNCTION, "tool_call_id": "callzq123", "content": THOUGHT}


def calling(*arguments: dict[str, Any]) -> Message:
    """A turn that calls the made-up function, once for each set of arguments."""
    calls = [{"id": "callzq123", "type": "function", "function": {"name": FUNCTION, "arguments": a}} for a in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class Template:
    def __init__(
        self, tokenizer: Tokenizer, apply: Callable[..., Any], kwargs: dict[str, Any], stop_ids: Iterable[int]
    ) -> None:
        """`stop_ids` are those that the model's generation config lists."""
        self.tokenizer, self.apply, self.kwargs = tokenizer, apply, kwargs
        added = tokenizer.added_tokens_decoder
        self.known_stops = {tokenizer.eos_token, *(added[number].content for number in stop_ids if number in added)}
        tokens = sorted((token.content for token in added.values() if token.content.strip()), key=len, reverse=True)
        self.added_token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def render(self, messages: list[Message], tools: Any = None, as_prompt: bool = False) -> str:
        fitted = [self._fit(message) for message in with_whole_answers(messages)]
        text = self._render(_in_parts(fitted) if self._wants_parts else fitted, tools, as_prompt)
        started = messages[-1].get(STARTED, "") if as_prompt else ""
        if started.startswith("<think>") and text.rstrip().endswith("<think>"):  # The template has opened it too.
            text = text.rstrip().removesuffix("<think>")
        return text + started

    def _render(self, messages: list[Message], tools: Any = None, as_prompt: bool = False) -> str:
        arguments = self.kwargs | ({"tools": tools} if tools else {})
        is_plain = not tools and all(m.keys() <= _PLAIN_KEYS and isinstance(m["content"], str) for m in messages)
        try:
            if is_plain and (variables := self._variables):
                template = _compile_jinja_template(self.tokenizer.get_chat_template())
                return template.render(variables, messages=messages, add_generation_prompt=as_prompt)
            return self.apply(messages, tokenize=False, add_generation_prompt=as_prompt, **arguments)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"the chat template refuses this row ({brief(error)}). Mend the row or the template."
            ) from None

    @cached_property
    def _variables(self) -> dict[str, Any] | None:
        """What Jinja needs to render plain turns itself, in a third of the time; if that gives the same text."""
        turns = [*ASKED, ANSWERED, *ASKED]
        with suppress(Exception):
            variables = {"tools": None, "documents": None} | self.tokenizer.special_tokens_map | self.kwargs
            template = _compile_jinja_template(self.tokenizer.get_chat_template())
            own = self.apply(turns, tokenize=False, add_generation_prompt=True, **self.kwargs)
            if template.render(variables, messages=turns, add_generation_prompt=True) == own:
                return variables if getattr(self.apply, "__self__", None) is self.tokenizer else None
        return None

    def _tried(self, messages: list[Message], tools: Any = None, parts: bool | None = None) -> str:
        """What it writes after the question, for messages that are not fitted to it. Empty if it refuses them."""
        with suppress(UserError):
            text = self._render(
                _in_parts(messages) if (self._wants_parts if parts is None else parts) else messages, tools
            )
            return text.rpartition(QUESTION)[2] if QUESTION in text else ""
        return ""

    def _fit(self, message: Message) -> Message:
        """Templates differ in where they look for a thought, and in how they take a call."""
        thought = next((message[key] for key in THOUGHT_KEYS if message.get(key)), None)
        if thought and self.thought_key:
            message = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
            message[self.thought_key] = thought
        return _in_call_form(message, *self._call_form) if message.get("tool_calls") and self._call_form else message

    @cached_property
    def _wants_parts(self) -> bool:
        as_text, as_parts = (ANSWER in self._tried([*ASKED, ANSWERED], parts=parts) for parts in (False, True))
        return as_parts and not as_text

    @cached_property
    def thought_key(self) -> str | None:
        return next((key for key in THOUGHT_KEYS if THOUGHT in self._tried([*ASKED, ANSWERED | {key: THOUGHT}])), None)

    @cached_property
    def writes_think_tags(self) -> bool:
        return "</think>" in self._tried([*ASKED, ANSWERED | {str(self.thought_key): THOUGHT}])

    @cached_property
    def strips_thoughts(self) -> bool:
        """It knows <think>, as it cuts that out of an answer."""
        text = self._tried([*ASKED, ANSWERED | {"content": f"<think>{THOUGHT}</think>{ANSWER}"}])
        return ANSWER in text and THOUGHT not in text

    @cached_property
    def _call_form(self) -> tuple[bool, ...] | None:
        forms = product((False, True), repeat=2)
        return next(
            (f for f in forms if ANSWER in self._tried([*ASKED, _in_call_form(calling({"a": ANSWER}), *f)])), None
        )

    @property
    def writes_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def end_of_turn(self) -> str | None:
        """The token on which the model ends an answer."""
        last = self.render([*ASKED, ANSWERED]).rpartition(ANSWER)[2]
        followed = self._tried([*ASKED, ANSWERED, {"role": "user", "content": THOUGHT}]).partition(THOUGHT)[0]
        followed = followed.rpartition(ANSWER)[2]
        if not (closing := self.added_token.findall(last)):  # Then it ends with the next speaker's token.
            return next(iter(self.added_token.findall(followed)), None)
        # What comes whether or not another turn follows belongs to this one. A header, in words, belongs to the next.
        always = self.added_token.findall(commonprefix([last, followed]))
        stop = next((token for token in always if token in self.known_stops), None)
        return stop or (always[-1] if always and not self.added_token.sub("", last).strip() else closing[0])

    @cached_property
    def end_of_call(self) -> str | None:
        """The token on which the model hands over to a tool."""
        if not self.writes_calls:
            return None
        turns = [*ASKED, self._fit(calling({"a": ANSWER}))]
        last = self._tried(turns).rpartition(ANSWER)[2]
        followed = self._tried([*turns, TOOL_REPLY]).partition(THOUGHT)[0].rpartition(ANSWER)[2]
        closing, following = self.added_token.findall(last), self.added_token.findall(followed.removeprefix(last))
        stops = [token for token in [*closing, *following[:1]] if token in {self.end_of_turn, *self.known_stops}]
        if stops or str(self.end_of_turn) in self.render([*ASKED, ANSWERED]).rpartition(ANSWER)[2]:
            return (stops or closing[::-1] or [self.end_of_turn])[0]
        return (following or [self.end_of_turn])[0]


def _in_parts(messages: list[Message]) -> list[Message]:
    return [
        m | {"content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
        for m in messages
    ]


def _in_call_form(message: Message, arguments_as_text: bool, null_content: bool) -> Message:
    calls = message["tool_calls"]
    if arguments_as_text:
        texts = [json.dumps(call["function"].get("arguments", {}), ensure_ascii=False) for call in calls]
        calls = [c | {"function": c["function"] | {"arguments": text}} for c, text in zip(calls, texts, strict=True)]
    return message | {"tool_calls": calls} | ({"content": None} if null_content else {})
