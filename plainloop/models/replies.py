"""Take a generated text apart into its thought, its answer and its tool calls.

The markup is learnt from the template, by having it write made-up turns. References with calls go the same way as
predictions, so equal calls come out equal even where a format is read loosely.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from plainloop.batch import Example
from plainloop.data.conversations import Message
from plainloop.errors import UserError
from plainloop.models.chat import Chat
from plainloop.models.template import ANSWER, ANSWERED, ASKED, FUNCTION, THOUGHT, TOOL_REPLY, calling
from plainloop.scores import Generated
from plainloop.text import CALL_MARK, call_line

Call = tuple[str, Any]  # A name, and the arguments.
_TAG = r"<[^<>]+>|\[[^\[\]]+\]"
_NAME = r"[\w.-]+"


class Replies:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        special = [token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")

    def split(self, example: Example, generated: Generated, stops: list[str]) -> Generated:
        """Set the thought apart from the answer, and bring tool calls to one form."""
        reply = self.read(*self._texts(example, generated, stops), example.may_call)
        return replace(generated, thought=reply[0], text=reply[1]) if reply else generated

    def calls_as_written(self, example: Example, generated: Generated, stops: list[str]) -> list[Call]:
        return self._calls(self._split(*self._texts(example, generated, stops))[1])[1]

    def _texts(self, example: Example, generated: Generated, stops: list[str]) -> tuple[str, str]:
        """The end of the prompt, and what followed it, with their special tokens."""
        text = self.chat.tokenizer.decode(generated.ids)
        for stop in stops:
            text = text.partition(stop)[0]
        started = example.started
        prompt = self.chat.tokenizer.decode((example.prompt or [])[-32 - len(started.encode()) :])
        if started:
            before = prompt.removesuffix(started)
            thought, answer = self._split(before, started + ANSWER)
            if thought is not None and not answer:  # The model goes on with a thought.
                return before, started + text
        return prompt, text

    def read(self, prompt: str, text: str, may_call: bool) -> tuple[str | None, str] | None:
        """The thought, and the answer with a line for each call. None if the text is a plain answer.

        `prompt` is the end of the prompt. Both keep their special tokens, and `text` has no stop token.
        """
        thought, rest = self._split(prompt, text)
        calls: list[Call] = []
        lead = next((lead for lead in self._leads if lead and rest.lstrip().startswith(lead)), "")
        if may_call and not (lead and self._calls(lead)[1]):  # "to=user" is written as a call would be.
            rest, calls = self._calls(rest)
        rest = rest.lstrip().removeprefix(lead)
        if lead and not thought:  # One in <think> tags, where the template has markup of its own.
            thought, rest = inline if (inline := self._split("", rest))[0] is not None else (thought, rest)
        if thought is None and not calls and not self._special.sub("", lead):
            return None
        answer = self._special.sub("", rest).strip()
        if calls:
            answer = answer.removesuffix(self._header_of_a_call).strip()
        lines = [answer, *(call_line(*call) for call in calls)]
        return self._special.sub("", thought or "").strip() or None, "\n".join(filter(None, lines))

    def calls_in(self, text: str) -> tuple[str, list[Call]]:
        """Of an answer that `read` gave: its text, and the name and the arguments of each call."""
        lines, calls = text.split("\n"), list[Call]()
        with suppress(ValueError):
            while lines and (found := re.fullmatch(rf"{re.escape(CALL_MARK)}({_NAME}) (.*)", lines[-1])):
                calls.insert(0, (found[1], json.loads(found[2])))
                lines.pop()
        return "\n".join(lines), calls

    def tries_to_call(self, ids: list[int]) -> bool:
        """Whether the answer has the markup that opens a call, and that no plain answer has."""
        opening = (self._call_markup or {}).get("opening", "")
        _, text = self._split("", self.chat.tokenizer.decode(ids))
        plain = "".join(self._made_up(ANSWERED)[1:])
        tags = [tag for tag in re.findall(_TAG, opening) if tag not in plain and "think" not in tag]
        patterns = [*map(re.escape, tags[:1]), _loosely(opening)]
        return any(re.search(pattern, text) and not re.search(pattern, plain) for pattern in patterns)

    def without_stop(self, written: str) -> str:
        return written.removesuffix(next((stop for stop in self.chat.stop_tokens() if written.endswith(stop)), ""))

    def _made_up(self, *turns: Message) -> tuple[str, str]:
        with suppress(UserError):
            prompt, written = self.chat.answer([*ASKED, *turns], None, [])
            return prompt, self.without_stop(written)
        return "", ""

    @cached_property
    def _thought_markup(self) -> tuple[str, str, str]:
        """What opens a thought, what closes it, and what then comes before the answer."""
        prompt, written = self._made_up(ANSWERED | {"reasoning_content": THOUGHT})
        before, found, after = written.partition(THOUGHT)
        opener, closer = before.strip() or "".join(re.findall(_TAG, prompt)[-1:]), re.search(_TAG, after)
        if not (found and opener and closer):
            return "<think>", "</think>", ""
        return opener, closer[0], after[closer.end() :].partition(ANSWER)[0].strip()

    @cached_property
    def _leads(self) -> list[str]:
        """Markup in front of an answer, after a thought, without one, and after a tool's reply."""
        texts = [self._split(*self._made_up(*turns, ANSWERED))[1] for turns in ([], [calling({}), TOOL_REPLY])]
        return [self._thought_markup[2], *(text.partition(ANSWER)[0].strip() for text in texts)]

    @cached_property
    def _header_of_a_call(self) -> str:
        """The words that the template writes between a thought and a call, such as the speaker's name."""
        _, text = self._split(*self._made_up(calling({}) | {"reasoning_content": THOUGHT}))
        before, calls = self._calls(text)
        return self._special.sub("", before).strip() if calls else ""

    def _split(self, prompt: str, text: str) -> tuple[str | None, str]:
        thought = None
        for opener, closer in dict.fromkeys([self._thought_markup[:2], ("<think>", "</think>")]):
            if (thought is None and prompt.rstrip().endswith(opener)) or text.lstrip().startswith(opener):
                found, _, text = text.lstrip().removeprefix(opener).partition(closer)  # If it never ends, it is all.
                thought = (thought or "") + found
        return thought, text

    @cached_property
    def _call_markup(self) -> dict[str, Any] | None:
        """Patterns for a call's name and its arguments; for the arguments None, if they are JSON."""
        texts, numbers = (
            self._split(*self._made_up(calling({"key_a": a, "key_b": b})))[1] for a, b in ((ANSWER, THOUGHT), (71, 72))
        )
        if not (found := re.search(rf"(?s)(.*?){FUNCTION}(.*?)key_a(.*?){ANSWER}(.*?)key_b.*?{THOUGHT}(.*)", texts)):
            return None
        opening, after_name = found[1].strip(), found[2]
        markup: dict[str, Any] = {"opening": opening, "argument": None}
        if re.fullmatch(r'"\s*:\s*"', found[3]) and after_name.endswith('{"'):
            markup["before_json"] = _loosely(after_name.removesuffix('{"')).replace(FUNCTION, _NAME)
        elif others := re.search(r"(?s)key_a(.*?)71(.*?)key_b.*?72(.*)", numbers):
            # Quotes or a type may stand around a text and not around a number.
            between, apart, closing = ([found[n], others[n - 2]] for n in (3, 4, 5))
            first = _either([after_name]).replace(FUNCTION, _NAME)
            markup["argument"] = rf"(?:^{first}|{_either(apart)})\s*({_NAME})({_either(between)})"
            markup["closing"] = {
                "".join(start.split()): _loosely(re.split(r"(?<=[)>}])", end)[0])
                for start, end in zip(between, closing, strict=True)
            }
        else:
            return None
        # A second call may be set off in another way than the first.
        two = self._split(*self._made_up(calling({"key_a": ANSWER}, {"key_a": THOUGHT})))[1]
        second = two.partition(ANSWER)[2].partition(FUNCTION)[0] if THOUGHT in two else opening
        shared = commonprefix([opening[::-1], second.rstrip()[::-1]])[::-1]
        starts = [shared] if len(shared) > 2 else [opening, second.strip()[-1:]]
        follower = _loosely(after_name.lstrip()[:1])
        return markup | {"name": rf"(?:{_either(starts)})\s*({_NAME})(?=\s*{follower}|\s*<|\s*$)"}

    def _calls(self, text: str) -> tuple[str, list[Call]]:
        """The text before the first call, and the calls."""
        if not self.chat.has_template or not self.chat.template.writes_calls or not (markup := self._call_markup):
            return text, []
        first = re.search(_loosely(markup["opening"]) + rf"\s*{_NAME}", text)
        names = list(re.compile(markup["name"]).finditer(text, first.start())) if first else []
        calls, done = [], 0
        for name, following in zip(names, [*names[1:], None], strict=False):
            if name.start() < done:  # Inside the last call's arguments.
                continue
            if markup["argument"]:
                body = text[name.end() : following.end() if following else None]
                arguments = _arguments(markup, body)
            else:
                try:
                    start = re.compile(rf"\s*{markup['before_json']}\s*").match(text, name.end())
                    arguments, done = json.JSONDecoder().raw_decode(text, start.end() if start else -1)
                except ValueError:
                    return text, []  # No valid call: it stays as it was written, and matches none.
            calls.append((name[1], arguments))
        return (text[: first.start()], calls) if first and calls else (text, [])


def _arguments(markup: dict[str, Any], body: str) -> dict[str, Any]:
    _, *parts = re.split(markup["argument"], body)  # For each, its key, what follows a key, and its value.
    if parts and (ends := list(re.finditer(markup["closing"]["".join(parts[-2].split())], parts[-1]))):
        parts[-1] = parts[-1][: ends[-1].start()]
    return {key: _value(value) for key, value in zip(parts[::3], parts[2::3], strict=True)}


def _loosely(markup: str) -> str:
    """A pattern for this text, with any spacing."""
    return r"\s*".join(map(re.escape, re.findall(r"<[^<>\s]*>|\w+|\S", markup)))


def _either(markups: list[str]) -> str:
    return "|".join(rf"\s*{_loosely(markup)}" for markup in sorted(set(markups), key=len, reverse=True))


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text.strip()
