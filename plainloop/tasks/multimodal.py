"""One chat model on a mix of rows with pictures, with clips, and with text alone, through its own processor."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForMultimodalLM, PreTrainedModel

from plainloop.batch import Example, sequences_of
from plainloop.config import RunConfig, updated
from plainloop.data.conversations import read_tools
from plainloop.data.fields import Fields
from plainloop.data.media import ROLES, files_of, read_media
from plainloop.errors import UserError
from plainloop.models.chat import Tokens
from plainloop.models.held import held_processor
from plainloop.models.media_chat import Expanded, MediaChat, placeholders_of
from plainloop.models.towers import load_processor
from plainloop.runners.multimodal import MultimodalRunner
from plainloop.tasks.causal_lm import CausalLM
from plainloop.tasks.language_model import runner_options


class Multimodal(CausalLM):
    auto_class = AutoModelForMultimodalLM
    roles = (*CausalLM.roles, *ROLES, "offset", "duration")
    lora_task = None
    may_pack = False

    chat: MediaChat

    def resolve(self, config: RunConfig) -> RunConfig:
        group_by = list(dict.fromkeys([*config.eval.group_by, "modality"]))
        return super().resolve(updated(config, {"eval.group_by": group_by}))

    def _make_chat(self, stop_ids: list[int]) -> MediaChat:
        options = self.config.model
        processor = load_processor(options, self.tokenizer, held_processor(self.config.given))
        if not placeholders_of(processor) or not processor.chat_template:
            raise UserError(
                f"task: multimodal needs a chat model that takes pictures or audio, and '{options.name}' is not "
                "one. If it only lacks a template, set model.chat_template."
            )
        return MediaChat(self.tokenizer, processor, options.chat_template_kwargs, stop_ids, self.max_length)

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.chat.processor.chat_template, self.chat.processor.to_json_string()]

    def encode(self, fields: Fields) -> list[Example]:
        kinds = {kind for kind, _ in files_of(read_media(fields, needs_answer=not fields.get("choices")) or [])}
        if unknown := kinds - set(self.chat.placeholders):
            raise UserError(f"the row has an {min(unknown)}, and '{self.config.model.name}' takes none.")
        if kinds and fields.get("choices") and not fields.has("completion"):
            raise UserError("`choices` are scored for text alone. With a `map`, put them into the prompt.")
        examples = self._encode_media(fields) if kinds else super().encode(fields)
        for example in examples[-1:]:
            example.group = {"modality": "+".join(sorted(kinds)) or "text"}
        return examples

    def _encode_media(self, fields: Fields) -> list[Example]:
        messages = read_media(fields) or []
        clips = [file for kind, file in files_of(messages) if kind == "audio"]
        too_long = next(filter(None, (self.chat.samples(clip)[1] for clip in clips)), None)
        self.chat.start_row(messages, read_tools(fields))
        examples = self.encode_chat(messages, fields)
        for example in examples:
            example.too_long = example.too_long or too_long
        last = examples[-1] if examples else None
        if last and len(last.prompt or []) >= min(self.max_length, self.position_limit - 1):
            last.prompt, last.labelled = None, True  # It was cut at its start, where the pictures are.
        elif last and not last.labelled:
            asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
            last.inputs |= self.chat.expanded_prompt(asked, read_tools(fields)).media
        return examples

    def example(self, tokens: Tokens) -> Example:
        example = super().example(tokens)
        if isinstance(tokens, Expanded) and example.too_long:
            example.length = max((end for _, end in example.inputs["spans"]), default=1)
            example.inputs["input_ids"] = example.inputs["input_ids"][: example.length]
        example.inputs |= getattr(tokens, "media", {})
        return example

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        sequences = [sequence for example in examples for sequence in sequences_of(example)]
        types = self.chat.token_types(sequences, [sequence["input_ids"] for sequence in sequences])
        return self.chat.media_inputs(sequences) | types | super().collate(examples)

    def show(self, example: Example) -> str:
        return re.sub(
            r"(<[^<>\s]+>)\1{2,}", lambda run: f"{run[1]} x {len(run[0]) // len(run[1])}", super().show(example)
        )

    def make_runner(self, model: PreTrainedModel) -> MultimodalRunner:
        return MultimodalRunner(model, runner_options(self, model), self.chat, self.may_pack)

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        super().save_parts(model, folder)
        self.chat.processor.save_pretrained(folder)
