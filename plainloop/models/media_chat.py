"""A chat with pictures or clips. Its template writes one token for each; the processor knows what belongs there."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from plainloop.batch import pad
from plainloop.data.audio import Clip, fit_clip, read_clip
from plainloop.data.conversations import Message
from plainloop.data.media import File, files_of
from plainloop.data.pictures import read_picture
from plainloop.errors import UserError, brief
from plainloop.models.chat import Chat, Tokens
from plainloop.models.load import Tokenizer

_TEXT_KEYS = ("input_ids", "attention_mask")


@dataclass
class Expanded(Tokens):
    media: dict[str, Any] = field(default_factory=dict)  # What `collate` needs beside the ids.


class MediaChat(Chat):
    def __init__(
        self,
        tokenizer: Tokenizer,
        processor: Any,
        template_kwargs: dict[str, Any],
        stop_ids: list[int],
        max_length: int,
    ) -> None:
        super().__init__(tokenizer, template_kwargs, processor.apply_chat_template, stop_ids)
        self.processor, self.max_length = processor, max_length
        self.placeholders = placeholders_of(processor)
        start = self.render([{"role": "user", "content": "a"}])
        self.writes_start = start.startswith(tokenizer.bos_token or "")  # If not, the processor adds it.
        # Such as which tokens are a picture's, which steers Gemma's attention and Qwen's positions.
        self.per_token = [name for name in processor(text=["a"]) if name not in _TEXT_KEYS]
        self._last_processed: tuple[Any, dict[str, Tensor]] = (None, {})

    def start_row(self, messages: list[Message], tools: Any) -> None:
        """Check that the template writes a placeholder for each file."""
        self._last_processed = (None, {})  # A file may have changed since.
        text = self.render(messages, tools)
        for kind, token in self.placeholders.items():
            wanted = sum(own == kind for own, _ in files_of(messages))
            if (found := text.count(token)) != wanted:
                raise UserError(
                    f"expected {wanted} {token} here, and found {found}. Check every text, and the template."
                )

    def encode(self, messages: list[Message], tools: Any = None) -> list[Tokens]:
        return [self._expand_chat(tokens, messages) for tokens in super().encode(messages, tools)]

    def prompt(self, messages: list[Message], tools: Any = None) -> list[int]:
        return self.expanded_prompt(messages, tools).ids

    def expanded_prompt(self, messages: list[Message], tools: Any) -> Expanded:
        ids = super().prompt(messages, tools)
        return self._expand(self.render(messages, tools, as_prompt=True), ids, messages)

    def _expand_chat(self, tokens: Tokens, messages: list[Message]) -> Expanded:
        """Answers that start past the length limit are left out with their pictures, so that no cut falls in one."""
        if not tokens.spans:
            return self._expand(self.tokenizer.decode(tokens.ids), tokens.ids, messages)
        spans: list[tuple[int, int]] = []
        kept, files_so_far, added_tokens = Expanded([], []), -1, 0
        for (start, end), text in zip(tokens.spans, tokens.prompts, strict=True):
            if (files := sum(map(text.count, self.placeholders.values()))) > files_so_far:
                prompt = self._expand(text, tokens.ids[:start], messages)
                files_so_far, added_tokens = files, len(prompt.ids) - start
                if len(prompt.ids) >= self.max_length:
                    break
                if any(prompt.ids[a:b] != kept.ids[a:b] for a, b in spans):
                    raise UserError("the processor lays a picture out anew once another follows. Use one turn a row.")
                kept = replace(prompt, ids=prompt.ids + tokens.ids[start:])
            spans.append((start + added_tokens, end + added_tokens))
        ids = kept.ids[: spans[-1][1]] if spans else []
        missing = len(tokens.ids) + added_tokens - len(ids)
        ids += [self.tokenizer.pad_token_id or 0] * missing  # Only for the length: the task cuts them off.
        return Expanded(ids, spans, tokens.notes, media=kept.media)

    def _expand(self, text: str, ids: list[int], messages: list[Message]) -> Expanded:
        """`ids` hold `text`, with one token for each file."""
        files = {}
        for kind, token in self.placeholders.items():
            if found := [file for own, file in files_of(messages) if own == kind][: text.count(token)]:
                files[kind] = found
        if not files:
            if any(token in text for token in self.placeholders.values()):
                raise UserError(f"the text has {' or '.join(self.placeholders.values())}, but the row has no file.")
            return Expanded(ids, [])
        if self._last_processed[0] != (text, files):  # A row's answer and its generation have the same prompt.
            self._last_processed = (text, files), self._run_processor([text], [files])
        made = self._last_processed[1]
        if "cross_attention_mask" in made:
            raise UserError("this model sees pictures through cross-attention. It needs a task of its own.")
        types = {name: made[name][0].tolist() for name in self.per_token if name in made}
        stored = {kind: found[0] if len(found) == 1 else found for kind, found in files.items()}
        return Expanded(made["input_ids"][0].tolist(), [], media=stored | types)

    def _run_processor(self, texts: list[str], rows: list[dict[str, list[File]]]) -> dict[str, Tensor]:
        arguments: dict[str, Any] = {"text": texts, "add_special_tokens": not self.writes_start}
        if any(row.get("image") for row in rows):
            arguments["images"] = [[read_picture(file) for file in row.get("image", [])] for row in rows]
        if clips := [self.samples(file)[0] for row in rows for file in row.get("audio", [])]:
            arguments |= {"audio": clips, "sampling_rate": self.processor.feature_extractor.sampling_rate}
        try:
            return dict(self.processor(**arguments, padding=True, return_tensors="pt"))
        except (ValueError, ZeroDivisionError) as error:
            raise UserError(f"the model's processor refuses this row ({brief(error)}).") from None

    def samples(self, clip: Clip) -> tuple[np.ndarray, str | None]:
        """A clip's samples, and why it had to be cut if it was."""
        extractor = self.processor.feature_extractor
        samples = read_clip(clip, extractor.sampling_rate)
        # The model takes a lone audio token for an unexpanded one, so a clip must last a few frames.
        samples = np.pad(samples, (0, max(0, extractor.sampling_rate // 8 - len(samples))))
        return fit_clip(samples, extractor) if hasattr(extractor, "n_samples") else (samples, None)

    def media_inputs(self, sequences: list[dict[str, Any]]) -> dict[str, Tensor]:
        """What the towers get. The model fills the placeholders with it in their order, whichever row they are in."""
        rows = [{kind: _listed(sequence.get(kind)) for kind in self.placeholders} for sequence in sequences]
        rows = [row for row in rows if any(row.values())]
        if not rows:
            return {}
        if any(row.get("image") for row in rows):
            texts = ["".join(self.placeholders[kind] * len(files) for kind, files in row.items()) for row in rows]
            made = self._run_processor(texts, rows)
        else:
            clips = [self.samples(clip)[0] for row in rows for clip in row["audio"]]
            text = [self.placeholders["audio"] * len(clips)]
            rate = self.processor.feature_extractor.sampling_rate
            made = self.processor(text=text, audio=clips, sampling_rate=rate, return_tensors="pt")
        return {name: value for name, value in made.items() if name not in (*_TEXT_KEYS, *self.per_token)}

    def token_types(
        self, sequences: list[dict[str, Any]], rows: list[list[int]], left: bool = False
    ) -> dict[str, Tensor]:
        """What the model is told of each token beside its id."""
        pairs = list(zip(sequences, map(len, rows), strict=True))
        return {name: pad([(s.get(name, []) + [0] * n)[:n] for s, n in pairs], 0, left) for name in self.per_token}


def placeholders_of(processor: Any) -> dict[str, str]:
    tokens = {kind: getattr(processor, f"{kind}_token", None) for kind in ("image", "audio")}
    return {kind: str(token) for kind, token in tokens.items() if token}


def _listed(files: Any) -> list[File]:
    if not files:
        return []
    return files if isinstance(files, list) else [files]
