"""One episode: its messages, and its tokens as they were sampled."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from plainloop.batch import Example
from plainloop.data.conversations import Message
from plainloop.episodes.tools import MALFORMED
from plainloop.models.chat import Chat, Tokens
from plainloop.models.replies import Replies
from plainloop.scores import Generated

FIGURES = ("turns", "calls", "failed_calls", "cut_results")


@dataclass
class Episode:
    messages: list[Message]
    tools: Any  # Their schemas.
    # One sequence, whose spans are the model's own tokens. A template that rewrites earlier turns starts another.
    sequences: list[Tokens]
    counts: Counter[str] = field(default_factory=Counter)  # Of the FIGURES.
    last: Generated = field(default_factory=lambda: Generated("", cut_off=True))

    @classmethod
    def of(cls, example: Example) -> "Episode":
        assert example.chat is not None and example.prompt is not None
        return cls(list(example.chat["messages"]), example.chat["tools"], [Tokens(list(example.prompt), [])])

    @property
    def context(self) -> list[int]:
        return self.sequences[-1].ids

    def add_turn(self, replies: Replies, asked: Example, written: Generated, stops: list[str]) -> None:
        """The sampled ids are kept as they are. They are decoded only to find the answer and the calls."""
        tokens, ids = self.sequences[-1], written.ids + written.stop
        tokens.spans.append((len(tokens.ids), len(tokens.ids) + len(ids)))
        tokens.ids = tokens.ids + ids
        self.last = replies.split(asked, written, stops)
        self.counts["turns"] += 1

        answer, calls = replies.calls_in(self.last.text)
        if calls:  # With their arguments in the model's order. A line that only looks like a call is none.
            calls = replies.calls_as_written(asked, written, stops)
        if not (calls and self.tools):
            answer = self.last.text
        if self.tools and not calls and replies.tries_to_call(written.ids):
            answer, calls = "", [(MALFORMED, {"text": answer})]
        message: Message = {"role": "assistant", "content": answer}
        if self.last.thought:
            message["reasoning_content"] = self.last.thought
        if self.tools and calls:
            message["tool_calls"] = [self._call(number, *call) for number, call in enumerate(calls)]
        self.messages.append(message)

    def _call(self, number: int, name: str, arguments: Any) -> dict[str, Any]:
        if not isinstance(arguments, dict):
            name, arguments = MALFORMED, {"text": str(arguments)}
        identifier = f"call{len(self.messages):03d}{number:02d}"  # Mistral's template wants nine letters and digits.
        return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}

    def add_replies(self, chat: Chat, replies: list[Message], limit: int) -> bool:
        """Add them, with the template's tokens up to the next turn. False if that would leave no room to write."""
        prompt, written = chat.answer(self.messages, self.tools, [])
        following = chat.render([*self.messages, *replies], self.tools, as_prompt=True)
        if following.startswith(prompt + written) and self.last.stop:
            ids = self.context + chat.ids_after(self.context, following[len(prompt + written) :])
            sequences = [*self.sequences[:-1], Tokens(ids, self.sequences[-1].spans)]
        else:
            sequences = [*self.sequences, Tokens(chat.prompt([*self.messages, *replies], self.tools), [])]
        if len(sequences[-1].ids) >= limit:
            return False
        self.messages, self.sequences = [*self.messages, *replies], sequences
        return True

    def figures(self) -> dict[str, int]:
        return {name: self.counts[name] for name in FIGURES}
