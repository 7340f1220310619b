"""A template writes one token for a picture or a clip. The model's processor knows what belongs in its place."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from errors import UserError, brief
from loading.conversations import Message
from loading.media import File, files_of
from loading.pictures import read_picture
from modeling.chat import Tokens


@dataclass
class Expanded(Tokens):
    media: dict[str, Any] = field(default_factory=dict)  # What `collate` needs beside the ids.


def check_placeholders(task: Any, text: str, messages: list[Message]) -> None:
    for kind, token in task.placeholders.items():
        wanted = sum(own == kind for own, _ in files_of(messages))
        if (found := text.count(token)) != wanted:
            raise UserError(f"expected {wanted} {token} here, and found {found}. Check every text, and the template.")


def expand_chat(task: Any, tokens: Tokens, messages: list[Message]) -> Expanded:
    """Answers that start past the length limit are left out with their pictures, so that no cut falls in one."""
    if not tokens.spans:
        return expand_prompt(task, task.tokenizer.decode(tokens.ids), tokens.ids, messages)
    spans: list[tuple[int, int]] = []
    kept, files_so_far, added_tokens = Expanded([], []), -1, 0
    for (start, end), text in zip(tokens.spans, tokens.prompts, strict=True):
        if (files := sum(map(text.count, task.placeholders.values()))) > files_so_far:
            prompt = expand_prompt(task, text, tokens.ids[:start], messages)
            files_so_far, added_tokens = files, len(prompt.ids) - start
            if len(prompt.ids) >= task.max_length:
                break
            if any(prompt.ids[a:b] != kept.ids[a:b] for a, b in spans):
                raise UserError("the processor lays a picture out anew once another follows. Use one turn a row.")
            kept = replace(prompt, ids=prompt.ids + tokens.ids[start:])
        spans.append((start + added_tokens, end + added_tokens))
    ids = kept.ids[: spans[-1][1]] if spans else []
    ids += [task.pad_id] * (len(tokens.ids) + added_tokens - len(ids))  # Only for the length: `example` cuts it off.
    return Expanded(ids, spans, tokens.notes, media=kept.media)


def expand_prompt(task: Any, text: str, ids: list[int], messages: list[Message]) -> Expanded:
    """`ids` hold `text`, with one token for each file."""
    files = {}
    for kind, token in task.placeholders.items():
        if found := [file for own, file in files_of(messages) if own == kind][: text.count(token)]:
            files[kind] = found
    if not files:
        if any(token in text for token in task.placeholders.values()):
            raise UserError(f"the text has {' or '.join(task.placeholders.values())}, but the row has no file.")
        return Expanded(ids, [])
    if task.last_processed[0] != (text, files):  # A row's answer and its generation have the same prompt.
        task.last_processed = (text, files), run_processor(task, [text], [files])
    made = task.last_processed[1]
    if "cross_attention_mask" in made:
        raise UserError("this model sees pictures through cross-attention. It needs a task of its own.")
    types = {name: made[name][0].tolist() for name in task.per_token if name in made}
    stored = {kind: found[0] if len(found) == 1 else found for kind, found in files.items()}
    return Expanded(made["input_ids"][0].tolist(), [], media=stored | types)


def run_processor(task: Any, texts: list[str], rows: list[dict[str, list[File]]]) -> dict[str, Tensor]:
    arguments: dict[str, Any] = {"text": texts, "add_special_tokens": not task.chat.writes_start}
    if any(row.get("image") for row in rows):
        arguments["images"] = [[read_picture(file) for file in row.get("image", [])] for row in rows]
    if clips := [task.samples(file)[0] for row in rows for file in row.get("audio", [])]:
        arguments |= {"audio": clips, "sampling_rate": task.processor.feature_extractor.sampling_rate}
    try:
        return dict(task.processor(**arguments, padding=True, return_tensors="pt"))
    except (ValueError, ZeroDivisionError) as error:
        raise UserError(f"the model's processor refuses this row ({brief(error)}).") from None
