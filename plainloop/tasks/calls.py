"""Score a row's tool calls when no tool runs. The model gets the row up to each call, and must write that call."""

from dataclasses import replace
from itertools import islice
from typing import Any

from plainloop.batch import Example
from plainloop.data.conversations import Message
from plainloop.errors import UserError
from plainloop.models.replies import Replies
from plainloop.runners.causal import CausalRunner
from plainloop.scores import Generated
from plainloop.text import CALL_MARK, call_line


def reference_with_calls(replies: Replies, messages: list[Message], tools: Any) -> str | None:
    """The last message, if it calls a tool. It is read from what the template writes, as a prediction is."""
    before, written = replies.chat.answer(messages, tools, [])
    reply = replies.read(before, replies.without_stop(written), may_call=True)
    if not (messages[-1].get("tool_calls") or (reply and CALL_MARK in reply[1])):
        return None
    tokenizer = replies.chat.tokenizer
    return reply[1] if reply else tokenizer.decode(tokenizer.encode(written), skip_special_tokens=True)


def add_earlier_calls(
    example: Example, replies: Replies, messages: list[Message], turns: list[int], tools: Any, max_length: int
) -> None:
    """Give the example the prompt of each of these turns that calls a tool, and add the calls to its reference."""
    for turn in turns:
        if messages[turn].get("tool_calls"):
            example.call_prompts.append(replies.chat.prompt(messages[:turn], tools)[-max_length:])
            example.reference += _call_lines(replies, reference_with_calls(replies, messages[: turn + 1], tools) or "")


def with_earlier_calls(
    runner: CausalRunner, replies: Replies, examples: list[Example], texts: list[Generated]
) -> list[Generated]:
    """Each example's text, followed by the calls that the model writes for its earlier prompts."""
    asked = [
        replace(example, prompt=prompt, seed=(*example.seed, turn + 1), may_call=True, samples=1)
        for example in examples
        for turn, prompt in enumerate(example.call_prompts)
    ]
    written = iter(zip(asked, runner.write(asked, runner.decoder), strict=True))
    joined = []
    for example, text in zip(examples, texts, strict=True):
        for prompt, turn in islice(written, len(example.call_prompts)):
            calls = _call_lines(replies, replies.split(prompt, turn, runner.decoder.options.stop).text)
            text = replace(text, text=text.text + calls, cut_off=text.cut_off or turn.cut_off)
        joined.append(text)
    return joined


def refuse_if_a_tool_must_run(example: Example) -> None:
    """For a reward. A row whose own answer is a call needs no result, as that call is what is judged."""
    if example.call_prompts or (example.may_call and CALL_MARK not in str(example.reference)):
        raise UserError("the row has tools, and nothing would run them. Name their functions in eval.tools.")


def _call_lines(replies: Replies, text: str) -> str:
    return "".join("\n" + call_line(*call) for call in replies.calls_in(text)[1])
