"""A conversation to tokens and targets, with any chat template. It needs no generation markers."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerFast

from plainloop.data.conversations import PLAIN, STARTED, THOUGHT_KEYS, Message
from plainloop.errors import UserError
from plainloop.models.load import Tokenizer
from plainloop.models.template import ANSWERED, ASKED, Template
from plainloop.models.turns import left_out, written_after

Span = tuple[int, int]  # Start and end.


@dataclass
class Tokens:
    ids: list[int]
    spans: list[Span]  # The positions in `ids` that are targets.
    notes: list[str] = field(default_factory=list)  # On text of the row that is not in them.
    prompts: list[str] = field(default_factory=list)  # For each span of a conversation, the text before it.


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template_kwargs: dict[str, Any],
        apply: Callable[..., Any] | None = None,
        stop_ids: Iterable[int] = (),
        use_template: bool = True,
    ) -> None:
        """`apply` is a processor's apply_chat_template, to use in place of the tokenizer's."""
        self.tokenizer, self.template_kwargs = tokenizer, template_kwargs
        self.has_template = use_template and bool(apply or tokenizer.chat_template)
        self.writes_start = self.has_template  # Else the text starts as the tokenizer starts any text.
        self.apply = apply or tokenizer.apply_chat_template
        self.template = Template(tokenizer, self.apply, template_kwargs, stop_ids)
        self._endings: dict[str, list[int]] = {}

    def render(self, messages: list[Message], tools: Any = None, as_prompt: bool = False) -> str:
        if not self.has_template:
            return "".join(message["content"] + message.get(STARTED, "") for message in messages)
        return self.template.render(messages, tools, as_prompt)

    @cached_property
    def end_of_turn(self) -> str | None:
        """Without a template, EOS."""
        return self.template.end_of_turn if self.has_template else self.tokenizer.eos_token

    @cached_property
    def _without_template(self) -> "Chat":
        return Chat(self.tokenizer, {}, use_template=False)

    @cached_property
    def _marks(self) -> list[str]:
        """The special tokens that set turns apart."""
        with suppress(UserError):
            written = self.render([*ASKED, ANSWERED]) + (self.end_of_turn or "")
            special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
            return [token for token in special if token.strip() and token in written and "think" not in token]
        return []

    def notes_on_marks(self, messages: list[Message]) -> list[str]:
        """A text that holds one would be taken apart there."""
        notes = []
        for message in messages:
            if isinstance(message["content"], str) and (found := [m for m in self._marks if m in message["content"]]):
                if message["role"] == "assistant" and found == [self.end_of_turn]:
                    notes.append(
                        f"an answer holds {found[0]}, which ends its turn there, and is added again. Remove it"
                    )
                else:
                    notes.append(
                        f"the text already holds {found[0]}, a token of the chat template, and is templated again. "
                        "Remove the markup with a `map`, or give whole texts in a `text` column"
                    )
        return notes

    def stop_tokens(self) -> list[str]:
        end_of_call = self.template.end_of_call if self.has_template else None
        return list(dict.fromkeys(filter(None, [self.end_of_turn, end_of_call])))

    def stop_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(self.stop_tokens())

    def prompt(self, messages: list[Message], tools: Any = None) -> list[int]:
        if self.has_template and PLAIN in messages[0]:
            return self._without_template.prompt(messages)
        self._check(messages, tools)
        return self._start() + self.ids_of(self.render(messages, tools, as_prompt=True))

    def encode(self, messages: list[Message], tools: Any = None) -> list[Tokens]:
        """One sequence with every answer marked; or several, if the template rewrites a turn once another follows.

        Each answer is then trained in the context in which the model would have written it.
        """
        if self.has_template and PLAIN in messages[0]:
            return self._without_template.encode(messages)
        self._check(messages, tools)
        texts: list[tuple[str, list[Span]]] = []
        notes: list[str] = []
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant" and message.get("weight", 1):
                prompt, written = self.answer(messages[: turn + 1], tools, notes)
                earlier = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
                texts.append((prompt + written, [*earlier, (len(prompt), len(prompt + written))]))
        sequences = [tokens for text, spans in texts for tokens in self._tokenize(text, spans)]
        for tokens in sequences:
            tokens.notes = notes
        return sequences

    def answer(self, messages: list[Message], tools: Any, notes: list[str]) -> tuple[str, str]:
        """The prompt for the last message, and what the model must write after it. What is lost goes into `notes`."""
        if not self.has_template:
            if messages[-1].get("tool_calls"):
                raise UserError("this model has no chat template, and a tool call needs one. Set model.chat_template.")
            if tools or any(messages[-1].get(key) for key in THOUGHT_KEYS):
                notes.append("without model.chat_template, the tools and the thought are left out")
            return self.render(messages[:-1]), messages[-1]["content"] + str(self.end_of_turn)
        prompt, written = written_after(self.template, messages[:-1], messages[-1], tools)
        notes += left_out(self.template, messages, tools, prompt, written)
        return prompt, written

    def _check(self, messages: list[Message], tools: Any) -> None:
        if not self.has_template and [message["role"] for message in messages] not in (["user"], ["user", "assistant"]):
            raise UserError("this model has no chat template, and a conversation needs one. Set model.chat_template.")
        if self.end_of_turn is None:
            raise UserError(
                "no special token ends an answer, so the model would never learn to stop. In model.chat_template, "
                "write {{ eos_token }} after each answer, or list your own end token in model.add_tokens."
            )

    def _start(self) -> list[int]:
        return [] if self.writes_start else self.leading_ids

    def ids_of(self, text: str) -> list[int]:
        if self._direct:
            return self._direct.encode(text, add_special_tokens=False).ids
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @property
    def _direct(self) -> Any:
        """The tokenizer's backend, which is twice as fast on a short text; if the wrapper would add nothing."""
        backend = self.tokenizer.backend_tokenizer if self._is_plain_wrapper else None
        return backend if backend and backend.truncation is backend.padding is None else None

    @cached_property
    def _is_plain_wrapper(self) -> bool:
        self.tokenizer("")  # A call hands its settings to the backend.
        kind, usual = type(self.tokenizer), PreTrainedTokenizerFast
        return kind.__call__ is usual.__call__ and kind._encode_plus is usual._encode_plus

    def _tokenize(self, text: str, spans: list[Span]) -> list[Tokens]:
        start, marked, prompts, apart = self._start(), [], [], []
        if backend := self._direct:
            encoded = backend.encode(text, add_special_tokens=False)
            ids, offsets = start + encoded.ids, encoded.offsets
        else:
            encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids, offsets = start + encoded["input_ids"], encoded["offset_mapping"]
        for first, last in spans:
            inside = [i for i, (a, b) in enumerate(offsets, len(start)) if b > first and a < last]
            ending = self._ending(text[:first])
            if inside and ids[max(inside[0] - len(ending), 0) : inside[0]] == ending:
                marked.append((max(inside[0], 1), inside[-1] + 1))
                prompts.append(text[:first])
            elif inside:  # A token would straddle the boundary, but the model gets the prompt alone.
                prompt = start + self.ids_of(text[:first])
                answer = self.ids_after(prompt, text[first:last])
                apart.append(Tokens(prompt + answer, [(len(prompt), len(prompt + answer))], prompts=[text[:first]]))
        whole = [Tokens(ids[: marked[-1][1]], marked, prompts=prompts)] if marked else []
        return sorted(whole + apart, key=lambda tokens: tokens.spans[-1])

    def _ending(self, prompt: str) -> list[int]:
        """The ids that a prompt ends with. From a template's last special token on, they are the same for every row."""
        cut = max(len(prompt) - 100, 0)
        tags = list(self.template.added_token.finditer(prompt, cut))
        if not tags or len(self._endings) > 1000:
            return self.ids_of(prompt)
        if (ending := prompt[tags[-1].start() :]) not in self._endings:
            self._endings[ending] = self.ids_of(ending)
        return self._endings[ending]

    def ids_after(self, before: list[int], text: str) -> list[int]:
        """Text that goes on from other text. Alone, some tokenizers would put a space in front of it."""
        before = before[-2:]
        for anchor in ("", "\n", "\u2603"):
            ids, skipped = self.ids_of(anchor + text), self.ids_of(anchor)
            ids = ids[len(skipped) :]
            if self.tokenizer.decode(before + ids) == self.tokenizer.decode(before) + text:
                return ids
        return self.ids_of(text)

    @cached_property
    def leading_ids(self) -> list[int]:
        ids = self.tokenizer("a")["input_ids"]
        return ids[:1] if ids[:1] == [self.tokenizer.bos_token_id] else []

    @cached_property
    def _eos(self) -> int | None:
        return self.tokenizer.eos_token_id

    def plain_text(self, text: str) -> Tokens:
        """Text with no turns: every token but the first is a target, and EOS ends it."""
        ids = self.ids_of(text)
        ids = self.leading_ids * (ids[:1] != self.leading_ids) + ids
        eos = self._eos
        ids += [eos] if text and eos is not None and ids[-1:] != [eos] else []
        return Tokens(ids, [(1, len(ids))] if len(ids) > 1 else [])
