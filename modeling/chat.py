"""A conversation to tokens and targets, with any chat template.

The template needs no generation markers. An answer is what rendering it adds to the rendering of its prompt,
up to and including the end-of-turn token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2

from errors import UserError, brief
from loading.conversations import Message

Span = tuple[int, int]  # Start and end.


@dataclass
class Tokens:
    ids: list[int]
    spans: list[Span]  # The positions in `ids` that are targets.


class Chat:
    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any], apply: Callable[..., Any] | None = None
    ) -> None:
        """`apply` is a processor's apply_chat_template, to use in place of the tokenizer's."""
        self.tokenizer, self.template_kwargs = tokenizer, template_kwargs
        self.has_template = bool(apply or tokenizer.chat_template)
        self.apply = apply or tokenizer.apply_chat_template

    def render(self, messages: list[Message], tools: Any = None, as_prompt: bool = False) -> str:
        if not self.has_template:
            return "".join(message["content"] for message in messages)
        arguments = self.template_kwargs | ({"tools": tools} if tools else {})
        try:
            return self.apply(messages, tokenize=False, add_generation_prompt=as_prompt, **arguments)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"the chat template refuses this row ({brief(error)}). Mend the row or the template."
            ) from None

    @cached_property
    def end_of_turn(self) -> str | None:
        """The first special token that the template writes after an answer; without a template, EOS."""
        if not self.has_template:
            return self.tokenizer.eos_token
        tail = self.render([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "ANSWER"}])
        tail = tail.rpartition("ANSWER")[2]
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        return min((token for token in special if token in tail), key=lambda t: (tail.index(t), -len(t)), default=None)

    def prompt(self, messages: list[Message], tools: Any = None) -> list[int]:
        self._check(messages, tools)
        return self._tokenize(self.render(messages, tools, as_prompt=True), []).ids

    def encode(self, messages: list[Message], tools: Any = None) -> list[Tokens]:
        """One sequence with every answer marked; or several, if the template rewrites a turn once another follows.

        Each answer is then trained in the context in which the model would have written it.
        """
        self._check(messages, tools)
        texts: list[tuple[str, list[Span]]] = []
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant" and message.get("weight", 1):
                text, start = self._through_answer(messages[: turn + 1], tools)
                earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
                texts.append((text, [*earlier, (start, len(text))]))
        return [self._tokenize(text, spans) for text, spans in texts]

    def _check(self, messages: list[Message], tools: Any) -> None:
        if not self.has_template and [message["role"] for message in messages] not in (["user"], ["user", "assistant"]):
            raise UserError("this model has no chat template, and a conversation needs one. Set model.chat_template.")
        if self.end_of_turn is None:
            raise UserError(
                "no special token ends an answer, so the model would never learn to stop. In model.chat_template, "
                "write {{ eos_token }} after each answer, or list your own end token in model.add_tokens."
            )

    def _through_answer(self, messages: list[Message], tools: Any) -> tuple[str, int]:
        """The text up to the end of the last message, and where the answer starts in it."""
        prompt, text = self.render(messages[:-1], tools, as_prompt=True), self.render(messages, tools)
        if not self.has_template:
            return text + str(self.end_of_turn), len(prompt)
        prompt = prompt if text.startswith(prompt) else prompt.rstrip()
        if not text.startswith(prompt):
            raise UserError(
                f"the chat template's prompt (ending {prompt[-40:]!r}) is not how it starts a finished answer, so the "
                "answer cannot be located. Set model.chat_template_kwargs (a thinking switch?) or model.chat_template."
            )
        calls = messages[-1].get("tool_calls")
        if calls and text == self.render(
            [*messages[:-1], {"role": "assistant", "content": messages[-1]["content"]}], tools
        ):
            raise UserError("the chat template leaves tool calls out. Set model.chat_template to one that writes them.")
        end = text.rfind(str(self.end_of_turn), len(prompt))
        return text[: end + len(str(self.end_of_turn))] if end >= 0 else text.rstrip(), len(prompt)

    def _tokenize(self, text: str, spans: list[Span]) -> Tokens:
        # A template writes its own BOS. Without one, the text starts as the tokenizer starts any text.
        start = [] if self.has_template else self.leading_ids
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        marked = []
        for first, last in spans:
            # A token that straddles the boundary holds part of the answer, so it is a target.
            inside = [i for i, (a, b) in enumerate(encoded["offset_mapping"], len(start)) if b > first and a < last]
            marked += [(max(inside[0], 1), inside[-1] + 1)] if inside else []
        return Tokens(start + encoded["input_ids"], marked)

    @cached_property
    def leading_ids(self) -> list[int]:
        ids = self.tokenizer("a")["input_ids"]
        return ids[:1] if ids[:1] == [self.tokenizer.bos_token_id] else []

    def plain_text(self, text: str) -> Tokens:
        """Text with no turns: every token but the first is a target, and EOS ends it."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = self.leading_ids * (ids[:1] != self.leading_ids) + ids
        eos = self.tokenizer.eos_token_id
        ids += [eos] if text and eos is not None and ids[-1:] != [eos] else []
        return Tokens(ids, [(1, len(ids))] if len(ids) > 1 else [])
