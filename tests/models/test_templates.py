"""Every template that TRL ships, on five conversations."""

import contextlib
import json
import re

import pytest
from templates import ARGUMENTS, CALL, CONVERSATIONS, FIRST, NAMES, TOOLS, family, tokenizer_for, turn, twin_targets

from plainloop.data.conversations import split_thought
from plainloop.errors import UserError
from plainloop.models.chat import Chat
from plainloop.models.replies import Replies

pytestmark = pytest.mark.usefixtures("real_data")
SWITCHES = [{}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False}]


def can_write(chat, messages, tools):
    """Whether the template renders the conversation at all, in any of the usual ways to pass a call."""
    as_text = CALL | {"function": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}}
    for change in ({}, {"tool_calls": [as_text]}, {"tool_calls": [as_text], "content": None}):
        for parts in (False, True):
            shaped = [m | change if "tool_calls" in m else m for m in messages]
            shaped = [m | {"content": [{"type": "text", "text": m["content"]}]} if parts else m for m in shaped]
            try:
                text = chat.apply(shaped, tools=tools, tokenize=False, **chat.template_kwargs)
            except Exception:
                continue
            if "Blue." in text and (not tools or "old quay" in text):
                return True
    return False


def words(text):
    """Without spaces and empty thoughts, on which the twins differ among themselves."""
    return re.sub(r"^((<think>)?</think>)*(<think>)?", "", "".join(text.split()))


def check(name, chat, messages, tools):
    tokenizer, known = chat.tokenizer, family(name)
    sequences = chat.encode(messages, tools)
    notes = " ".join(sequences[0].notes)
    spans = [(tokens.ids, start, end) for tokens in sequences for start, end in tokens.spans]
    positions = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(spans) == len(positions)
    for (ids, start, end), position in zip(spans, positions, strict=True):
        message, prompt, written = messages[position], tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])
        thought, answer = split_thought(message)
        assert ids[:start] == chat.prompt(messages[:position], tools)
        assert written.count(answer or "old quay") == 1
        assert not any(other["content"] in written for other in messages[:position] if other["content"])
        stop = tokenizer.decode(ids[end - 1])
        assert stop in [known["eos"], *known["other_stops"]] and stop in chat.stop_tokens()
        assert not any(other in written.removesuffix(stop) for other in [known["eos"], *known["other_stops"]])
        assert not thought or (thought in written) != ("out the thought" in notes)
        for earlier in messages[:position]:
            assert earlier["content"] in prompt or f"a {earlier['role']} message" in notes
        assert not tools or ("Harbour tables" in prompt) != ("the tools" in notes)

        reply = Replies(chat).read(prompt, written.removesuffix(stop), may_call=bool(tools))
        found, text = reply or (None, tokenizer.decode(ids[start:end], skip_special_tokens=True))
        assert found == (thought if thought and thought in written else None)
        assert text.strip() == (answer or f"[call] tide {json.dumps(ARGUMENTS, sort_keys=True)}")

        twin = None if chat.template_kwargs else twin_targets(name, tokenizer, messages[: position + 1], tools)
        if twin is not None and (not thought or (thought in twin) == (thought in written)):
            twin = twin.strip().removesuffix(known["eos"]) if stop != known["eos"] and stop in twin else twin
            if stop == known["eos"] and chat.render(messages[: position + 1], tools).rstrip().endswith(stop):
                # Olmo 3 ends only its last turn so. The twin must end all alike, and takes the other token.
                twin = re.sub(r"<\|im_end\|>\s*$", stop, twin)
            if name == "diffusion_gemma" and messages[position - 1]["role"] == "tool":
                twin = "<|turn>model" + twin  # Its prompt lacks this header, so the model must write it.
            assert words(written) == words(twin)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.in_ci(*NAMES[::3])
def test_a_template_gives_the_right_targets_and_its_replies_are_read_back(name):
    tokenizer = tokenizer_for(name)
    for switches in SWITCHES:
        chat = Chat(tokenizer, switches)  # With no help from a generation config.
        for kind, messages in CONVERSATIONS.items():
            tools = TOOLS if kind == "call" else None
            try:
                if can_write(chat, messages, tools):
                    check(name, chat, messages, tools)
                else:
                    with pytest.raises(UserError, match="chat template"):
                        chat.encode(messages, tools)
            except (AssertionError, UserError) as error:
                error.add_note(f"In: {kind} {switches}")
                raise


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.in_ci(*NAMES[::3])
def test_calls_are_compared_by_name_and_arguments(name):
    chat = Chat(tokenizer_for(name), {})
    if not can_write(chat, CONVERSATIONS["call"], TOOLS):
        return

    def read(*calls):
        message = turn("assistant", "", tool_calls=[CALL | {"function": {"name": n, "arguments": a}} for n, a in calls])
        prompt, written = chat.answer([FIRST, message], TOOLS, [])
        return Replies(chat).read(prompt, Replies(chat).without_stop(written), may_call=True)[1]

    assert read(("tide", ARGUMENTS)) == read(("tide", dict(reversed(ARGUMENTS.items()))))
    assert read(("moon", {})) == "[call] moon {}"
    nested = [
        {"at": {"a": [1, 2], "b": "x, y"}},
        {"at": {"a": [1, 3], "b": "x, y"}},
        {"at": {"a": [1, 2], "b": "x, z"}},
    ]
    assert len({read(("tide", arguments)) for arguments in [ARGUMENTS, ARGUMENTS | {"days": 3}, *nested]}) == 5
    with contextlib.suppress(UserError):
        assert read(("tide", {"days": 1}), ("tide", {"days": 2})).count("[call]") == 2
    try:
        two = read(("tide", {"days": 1}), ("moon", {"port": "a"}))
    except UserError as error:
        assert "single tool-call" in str(error) or "leaves tool calls out" in str(error)
    else:
        assert two == '[call] tide {"days": 1}\n[call] moon {"port": "a"}'
