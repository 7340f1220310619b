"""A preference pair as two conversations that share their prompt."""

import re
from os.path import commonprefix

from plainloop.data.conversations import PLAIN, Message, before_answers, read_instruction, read_turns, with_system
from plainloop.data.fields import Fields
from plainloop.errors import UserError

PAIR_ROLES = ("prompt", "chosen", "rejected", "system", "tools", "messages", "conversations", "instruction", "input")
_ASKING = ("prompt", "messages", "conversations", "instruction")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def read_pair(fields: Fields, has_template: bool = True) -> list[list[Message]]:
    """The conversations that end in `chosen` and in `rejected`. Each is an answer, or holds its prompt as well."""
    pair = [read_turns(fields, role, "assistant") for role in ("chosen", "rejected")]
    are_texts = all(isinstance(fields.value(role), str) for role in ("chosen", "rejected"))
    if pair[0][0]["role"] == "assistant" and are_texts and not any(map(fields.has, _ASKING)):
        pair = _from_transcripts(fields, has_template)
    elif pair[0][0]["role"] == "assistant":
        prompt = _read_prompt(fields, answers=[own[0] for own in pair])
        pair = [prompt + answer for answer in pair]
    if any(messages[-1]["role"] != "assistant" for messages in pair):
        raise UserError("'chosen' and 'rejected' must each end with an answer of the assistant.")

    shared = next((n for n, (a, b) in enumerate(zip(*pair, strict=False)) if a != b), min(map(len, pair)) - 1)
    if pair[0] == pair[1]:
        fields.note("'chosen' and 'rejected' are equal, so the pair teaches nothing")
    elif any(own[shared]["role"] != "assistant" for own in pair):
        fields.note("'chosen' and 'rejected' have different prompts, so the pair compares unlike things")
    return [with_system(fields, [m | {"weight": 0} for m in own[:shared]] + own[shared:]) for own in pair]


def _read_prompt(fields: Fields, answers: list[Message]) -> list[Message]:
    """A role that the user has named wins; then one that has a value."""
    present = [role for role in _ASKING if fields.has(role)] or ["prompt"]
    role, *others = sorted(present, key=lambda role: (role not in fields.columns, fields.get(role) is None))
    if role == "instruction":
        return read_instruction(fields)
    prompt = before_answers(read_turns(fields, role, "user" if role == "prompt" else None), answers)
    chat = next((other for other in others if other in ("messages", "conversations") and fields.get(other)), None)
    if role == "prompt" and chat and role not in fields.columns:
        whole = before_answers(read_turns(fields, chat, None), answers)
        if whole[-len(prompt) :] == prompt:  # `prompt` only repeats its last question.
            return whole
        fields.note(f"'{chat}' is not used, as the row has a prompt too. Name the one that you want in `columns`")
    if role == "prompt" and fields.get("input") is not None and "input" in fields.columns:
        prompt[-1]["content"] += "\n\n" + fields.text("input")
    return prompt


def _from_transcripts(fields: Fields, has_template: bool) -> list[list[Message]]:
    """Two whole texts, whose shared prefix is the prompt."""
    texts = [fields.text(role) for role in ("chosen", "rejected")]
    has_speakers = all((first := _SPEAKER.match(text)) and first[1] == "Human" for text in texts)
    if has_speakers and has_template:
        return list(map(_speeches, texts))
    shared = commonprefix(texts)
    if has_speakers and "Assistant:" in shared:
        prompt = shared[: shared.rindex("Assistant:") + len("Assistant:")]
    else:  # Back to the end of a word, so that each answer has something of its own.
        prompt = re.sub(r"\s+\S*$", "", shared) if re.search(r"\s", shared) else "" if shared.isascii() else shared
    if not prompt.strip():
        raise fields.missing("prompt", expected="And 'chosen' and 'rejected' do not start with the same words. ")
    fields.note("there is no prompt, so the start that 'chosen' and 'rejected' share is taken for it, as plain text")
    asked = {"role": "user", "content": prompt, PLAIN: True}
    return [[asked, {"role": "assistant", "content": text[len(prompt) :]}] for text in texts]


def _speeches(text: str) -> list[Message]:
    """As hh-rlhf writes them. Where one speaker has two in a row, they are one turn."""
    _, *parts = _SPEAKER.split(text)
    messages: list[Message] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n\n{said}"
        else:
            messages.append({"role": role, "content": said})
    return messages
