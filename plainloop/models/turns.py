"""What a model has to write for one answer: from the prompt that it really gets, through the token that stops it.

Mostly that is what the finished conversation adds to its prompt. But a prompt may open a thought that the finished turn
lacks, or close one that it has, and a template may drop the thought that it expects the model to write.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from plainloop.data.conversations import STARTED, THOUGHT_KEYS, Message, split_thought
from plainloop.errors import UserError
from plainloop.models.template import ANSWER, ANSWERED, QUESTION, THOUGHT, Template


def written_after(template: Template, context: list[Message], message: Message, tools: Any) -> tuple[str, str]:
    """The prompt, and what follows it."""
    prompt = template.render(context, tools, as_prompt=True)
    text = message["content"] if STARTED in context[-1] else next(_attempts(template, context, message, tools, prompt))
    stop = str(template.end_of_call if message.get("tool_calls") and template.writes_calls else template.end_of_turn)
    for end in (stop, str(template.end_of_turn)):
        if end in text:
            return prompt, text[: text.rindex(end) + len(end)]
    return prompt, text + stop


def _attempts(template: Template, context: list[Message], message: Message, tools: Any, prompt: str) -> Iterator[str]:
    """The best first."""
    thought, answer = split_thought(message)
    plain = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
    plain = plain | {"content": answer} if thought is not None else plain
    opened, key = re.search(r"<think>(\s*)$", prompt), template.thought_key

    def parted(turn: Message) -> tuple[str, str]:
        return _parted(template, context, turn, tools, prompt)

    # As the template writes it, with the thought where the row has it or else where the template looks for it.
    turns = [message]
    if thought and key:
        moved = plain | {key: thought}
        turns = [moved] if opened else [message, moved]
    for turn in turns:
        unmatched, rest = parted(turn)
        if not unmatched.strip() and (not thought or thought[:80] in rest):
            yield rest
    if key and not thought:  # The prompt opens a thought: the template shows how to close it.
        unmatched, rest = parted(plain | {key: THOUGHT})
        if not unmatched.strip() and rest.lstrip().startswith(THOUGHT):
            yield rest.replace(THOUGHT, "", 1)

    unmatched, rest = parted(plain)
    lead = parted(ANSWERED)[1].partition(ANSWER)[0]
    if unmatched.strip() and lead.replace("</think>", "").strip():
        raise UserError(
            f"the chat template's prompt (ending {prompt[-40:]!r}) is not how it starts a finished answer, so the "
            "answer cannot be located. Set model.chat_template_kwargs (a thinking switch?) or model.chat_template."
        )
    inline = message["content"].removesuffix(answer) if thought is not None and answer != message["content"] else ""
    if opened:
        gap = opened[1]
        own = inline.removeprefix("<think>").removeprefix(gap) or f"{thought + gap if thought else ''}</think>{gap * 2}"
        yield own + re.sub(r"^\s*</think>\s*", "", rest)
    if thought and template.strips_thoughts and not unmatched.strip() and not prompt.rstrip().endswith("</think>"):
        yield (inline or f"<think>\n{thought}\n</think>\n\n") + rest
    yield rest  # With no thought, as the prompt leaves no room for one.


def _parted(template: Template, context: list[Message], turn: Message, tools: Any, prompt: str) -> tuple[str, str]:
    """What is left of the prompt, and of the finished conversation, from where the two part."""
    text = template.render([*context, turn], tools)
    if text.startswith(prompt):
        return "", text[len(prompt) :]
    if isinstance(context[-1]["content"], str):  # Earlier turns may be written otherwise too. They do not matter.
        marked = [*context[:-1], context[-1] | {"content": context[-1]["content"] + QUESTION}]
        prompt = template.render(marked, tools, as_prompt=True).rpartition(QUESTION)[2]
        text = template.render([*marked, turn], tools).rpartition(QUESTION)[2]
    shared = len(re.sub(r"<[^<>\s]*$", "", commonprefix([prompt, text])))  # Never in the middle of a tag.
    header, found, rest = text[shared:].partition(prompt[shared:] or "\0")
    if found.startswith("<") and re.fullmatch(r"<[^<>]+>\w*\s*", header):  # The prompt only lacks a speaker's header.
        return "", rest
    return prompt[shared:], text[shared:]


def left_out(template: Template, messages: list[Message], tools: Any, prompt: str, written: str) -> list[str]:
    """A note for each kind of text that the row has and the template drops. The last message is the answer."""
    *context, message = messages
    (thought, answer), notes = split_thought(message), []

    def is_dropped(position: int, text: Any, within: str) -> bool:
        """A template may escape or trim a text, so one that is not found gets a mark to look for."""
        if not isinstance(text, str) or not text.strip():
            return False
        if text.strip() in within and (len(text) > 20 or messages[position]["role"] in ("user", "assistant")):
            return False
        marked = [*messages[:position], messages[position] | {"content": text + THOUGHT}, *messages[position + 1 :]]
        whole = position == len(context)
        return THOUGHT not in template.render(marked if whole else marked[:-1], tools, as_prompt=not whole)

    calls = message.get("tool_calls") or []
    fewer = [
        template.render([*context, message | {"tool_calls": c}], tools)
        for c in (calls, calls[1:], calls[:-1])
        if calls[1:]
    ]
    if (
        any(c["function"]["name"] not in written for c in calls)
        or (calls and not template.writes_calls)
        or (fewer and fewer[0] in fewer[1:])
    ):
        raise UserError("the chat template leaves tool calls out. Set model.chat_template to one that writes them.")
    if is_dropped(len(context), answer, written):
        if not calls:
            raise UserError("the chat template leaves the answer out. Set model.chat_template to one that writes it.")
        notes.append("the chat template leaves out the text that comes with a tool call")
    if thought and thought[:80] not in written:
        notes.append(
            "the chat template leaves out the thought, or its prompt leaves no room for one. To train on thoughts, set "
            "its thinking switch in model.chat_template_kwargs, or another model.chat_template"
        )
    elif thought and answer != message["content"] and template.thought_key and not template.writes_think_tags:
        notes.append("<think> tags are trained as part of the answer, as this template has none. Use reasoning_content")
    for position, earlier in enumerate(context):
        if earlier["role"] != "assistant" and is_dropped(position, earlier["content"], prompt):
            notes.append(f"the chat template leaves out a {earlier['role']} message")
    if tools and prompt == template.render(context, None, as_prompt=True):
        notes.append("the chat template leaves out the tools")
    return notes
