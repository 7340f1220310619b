"""A Modelfile for Ollama, whose templates are Go's and not Jinja.

The chat template is tried on made-up chats, to learn what it writes between a message of one role and the next. If
those gaps give back its prompts for other chats too, they are written as a Go template.
"""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from plainloop.data.conversations import Message
from plainloop.errors import UserError
from plainloop.models.chat import Chat
from plainloop.runners.decoding import Decoder

START, END = "", "end"
_USUAL = ["u", "su", "uau", "suau", "suauau", "uauauau"]  # Each letter is a role.
_UNUSUAL = ["au", "sau", "uasu"]  # Ollama drops the first messages of a chat that is too long.
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_MONTHS = "January February March April May June July August September October November December"
# Go's templates have no trim. This finds the first and the last byte that is no white space.
_TRIMMED = (
    "{{ $from := -1 }}{{ $to := 0 }}{{ range $at := len $text }}{{ if not (eq (index $text $at) 9 10 11 12 13 32) }}"
    "{{ if lt $from 0 }}{{ $from = $at }}{{ end }}{{ $to = $at }}{{ end }}{{ end }}"
    "{{ if ge $from 0 }}{{ slice $text $from $to }}{{ slice (slice $text $to) 0 1 }}{{ end }}"
)


class Inexpressible(Exception):
    """Its text says why Ollama would get another prompt."""


@dataclass(frozen=True)
class Layout:
    gaps: dict[tuple[str, str], str]  # By the roles before and after.
    trimmed: set[str]  # The roles whose text loses the white space around it.

    def prompt(self, messages: list[Message]) -> str:
        text, before = "", START
        for message in messages:
            role, content = message["role"], message["content"]
            text += self.gaps[before, role] + (content.strip() if role in self.trimmed else content)
            before = role
        return text + self.gaps[before, END]


def modelfile(chat: Chat, decoder: Decoder) -> str:
    """The prompt, the stops and the way of sampling are predict.py's."""
    if hasattr(chat, "processor"):
        raise Inexpressible("a processor writes this model's prompts")
    layout = learn_layout(chat)
    options = decoder.options
    stops = [*chat.tokenizer.convert_ids_to_tokens(decoder.stop_ids), *options.stop]
    if any('"""' in stop for stop in stops):
        raise Inexpressible("a stop string holds three quotation marks")
    settings = {"temperature": options.temperature, "top_p": options.top_p, "top_k": 0}
    settings |= {"repeat_penalty": decoder.penalty, "repeat_last_n": 0 if decoder.penalty == 1 else -1}
    lines = ["FROM .", f'TEMPLATE """{_go_template(layout, chat)}"""']
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops]
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n"


def learn_layout(chat: Chat) -> Layout:
    """A date stands in it as its format between two NULs."""
    template = "{% macro strftime_now(form) %}\0{{ form }}\0{% endmacro %}\n" + chat.tokenizer.get_chat_template()
    undated = Chat(chat.tokenizer, chat.template_kwargs | {"chat_template": template})

    def render(messages: list[Message]) -> str:
        return undated.render(messages, as_prompt=True)

    asked = _made_up("u", "{}")
    if re.sub("\0(.*?)\0", lambda found: time.strftime(found[1]), render(asked)) != chat.render(asked, as_prompt=True):
        raise Inexpressible("the chat template computes with today's date")
    spaced = [render(_made_up(roles, " {} ")) for roles in ("su", "uau") if _is_taken(render, roles)]
    trimmed = {role for role in _ROLES.values() if not any(re.search(rf" Zq{role}\d+ ", text) for text in spaced)}
    layout = Layout({}, trimmed)
    for roles in _USUAL:
        if "s" not in roles or _is_taken(render, "su"):
            layout = _extended(layout, render, roles)
    for roles in _UNUSUAL:
        with suppress(Inexpressible, UserError):
            layout = _extended(layout, render, roles)
    return layout


def _made_up(roles: str, form: str) -> list[Message]:
    named = [_ROLES[letter] for letter in roles]
    return [{"role": role, "content": form.format(f"Zq{role}{number}")} for number, role in enumerate(named)]


def _is_taken(render: Callable[[list[Message]], str], roles: str) -> bool:
    with suppress(UserError):
        return bool(render(_made_up(roles, "{}")))
    return False


def _extended(layout: Layout, render: Callable[[list[Message]], str], roles: str) -> Layout:
    """With the gaps of one more chat, whose prompts it must then give for any text."""
    messages = _made_up(roles, "{}")
    gaps = re.split(r"Zq[a-z]+\d+", render(messages))
    if len(gaps) != len(messages) + 1:
        raise Inexpressible("the chat template leaves out or repeats a message")
    neighbours = pairwise([START, *(message["role"] for message in messages), END])
    layout = Layout(dict(zip(neighbours, gaps, strict=True)) | layout.gaps, layout.trimmed)
    for form in ("{}", ' \n{} "<b>" & é\\\n\nsecond  line\t\n'):
        if layout.prompt(messages := _made_up(roles, form)) != render(messages):
            raise Inexpressible("the chat template changes a message's text, or writes a turn by its place in the chat")
    return layout


def _go_template(layout: Layout, chat: Chat) -> str:
    """A chat in an order that the chat template has no form for is an error, but for an answer with no question."""
    bos = chat.tokenizer.bos_token if chat.leading_ids else ""  # Ollama adds it, as the tokenizer's config says.
    lines = ['{{ $before := "" }}{{ range .Messages }}{{ $text := .Content }}{{ if false }}']
    if chat.template.strips_thoughts or chat.template.writes_think_tags:  # Ollama then sets thoughts apart.
        lines.append("<think>{{ .Thinking }}</think>")
    for (before, role), gap in layout.gaps.items():
        if role != END:
            lines.append(f'{{{{ else if and (eq $before "{before}") (eq .Role "{role}") }}}}')
            lines.append(_go_text(gap.removeprefix(bos) if before == START else gap))
            lines.append(_TRIMMED if role in layout.trimmed else "{{ $text }}")
            lines.append("{{ $before = .Role }}")
    lines.append('{{ else if ne .Role "assistant" }}{{ index "The chat template has no form for this message." 99 }}')
    lines.append('{{ end }}{{ end }}{{ if eq $before "user" }}' + _go_text(layout.gaps["user", END]) + "{{ end }}")
    return "{{/*\n*/}}".join(lines)


def _go_text(text: str) -> str:
    """As quoted strings, so that no brace or quotation mark in it is taken for syntax."""
    plain, forms = text.split("\0")[::2], text.split("\0")[1::2]
    dates = ["".join(map(_go_date, re.split("(%.)", form))) for form in forms]
    return "".join(_quoted(part) + date for part, date in zip(plain, [*dates, ""], strict=True))


def _go_date(part: str) -> str:
    """Ollama gives today as 2006-01-02."""
    numbers = {"%Y": "0 4", "%m": "5 7", "%d": "8 10"}
    if part in numbers:
        return f"{{{{ slice currentDate {numbers[part]} }}}}"
    if part in ("%B", "%b"):
        names = [name if part == "%B" else name[:3] for name in _MONTHS.split()]
        test = '{{{{ if eq (slice currentDate 5 7) "{:02d}" }}}}{}{{{{ end }}}}'
        return "".join(test.format(number, name) for number, name in enumerate(names, 1))
    if part.startswith("%"):
        raise Inexpressible(f"the chat template writes the time as {part}")
    return _quoted(part)


def _quoted(text: str) -> str:
    if not text:
        return ""
    return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") + " }}"
