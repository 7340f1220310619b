"""Text to text with an encoder-decoder model."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, PreTrainedModel

from plainloop.batch import Batch, Example, pad, pad_inputs
from plainloop.config import Config
from plainloop.data.fields import EMPTY_PROMPT, Fields
from plainloop.errors import UserError
from plainloop.models.held import held_tokenizer
from plainloop.models.languages import language_token, load_translation_tokenizer
from plainloop.runners.seq2seq import Seq2SeqRunner
from plainloop.scores import Generated, Scores
from plainloop.tasks.language_model import (
    LanguageModelTask,
    UnknownTokens,
    mark_targets,
    runner_options,
    target_tensors,
)


class Seq2Seq(LanguageModelTask):
    auto_class: Any = AutoModelForSeq2SeqLM
    roles: tuple[str, ...] = ("source", "target", "references")
    answer_role: str | None = "target"
    lora_task: str | None = "SEQ_2_SEQ_LM"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if not self.model_config.is_encoder_decoder:
            raise UserError(
                f"task: {config.task} needs an encoder-decoder model, and '{self.config.model.name}' is not one."
            )
        self.tokenizer = load_translation_tokenizer(
            self.tokenizer, self.config.model, held_tokenizer(self.config.given)
        )
        self._unknown = UnknownTokens(self.tokenizer)
        self.language, leads = language_token(self.tokenizer)
        configs = (self.model_config, self.model_config.get_text_config(decoder=True))
        starts = [getattr(part, key, None) for key in ("decoder_start_token_id", "bos_token_id") for part in configs]
        # The decoder's prompt. A language code that ends the target is moved there, as mBART was trained.
        self.start: list[int] = [t for t in [None if leads else self.language, *starts] if t is not None][:1]
        if not self.start:
            raise UserError(f"The config of '{self.config.model.name}' has no decoder_start_token_id. Add one.")

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.start, self.language, getattr(self.tokenizer, "src_lang", None)]

    def encode(self, fields: Fields) -> list[Example]:
        source = self.tokenizer(fields.text("source"), verbose=False)["input_ids"]
        too_long = self.excess(len(source))
        if too_long:
            source = self.tokenizer(fields.text("source"), truncation=True, max_length=self.max_length)["input_ids"]
        reference = fields.text("target") if fields.has_target("target") else None
        target = [] if reference is None else self.tokenizer(text_target=reference, verbose=False)["input_ids"]
        target = target[1:] if target[:2] == [*self.start, self.language] else target  # It has written the start too.
        self._unknown.note(fields, target)
        if not fields.text("source").strip():
            fields.note(EMPTY_PROMPT)
        return [self.example({"input_ids": source}, len(source), target, reference, too_long)]

    def example(self, inputs: dict[str, Any], size: int, target: list[int], reference: Any, too_long: Any) -> Example:
        ids = self.start + target
        too_long, ids = too_long or self.excess(len(ids) - 1), ids[: self.max_length + 1]
        targets, labelled = len(ids) - len(self.start), reference is not None
        inputs = inputs | {"decoder_ids": ids}
        return Example(
            inputs, size + len(ids), targets, reference, self.start, labelled, too_long, answer_tokens=targets
        )

    def show(self, example: Example) -> str:
        ids = example.inputs["decoder_ids"]
        source = example.inputs.get("audio") or super().show(example)
        if isinstance(source, dict):  # A part of a clip, or its bytes.
            source = (
                ", ".join(f"{key} {str(value)[:300]}" for key, value in source.items() if key != "base64") or "a clip"
            )
        return f"{source} -> {mark_targets(self.tokenizer, ids, [(len(self.start), len(ids))])}"

    def encoder_inputs(self, examples: list[Example]) -> dict[str, Tensor]:
        return pad_inputs([example.inputs["input_ids"] for example in examples], self.pad_id)

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        rows = [example.inputs["decoder_ids"] for example in examples]
        ids = pad([row[:-1] or row for row in rows], self.pad_id)  # The decoder is causal, so it ignores this padding.
        targets = target_tensors(rows, [[(len(self.start), len(row))] for row in rows], ids.shape[1])
        return self.encoder_inputs(examples) | {"decoder_input_ids": ids} | targets

    def make_runner(self, model: PreTrainedModel) -> Seq2SeqRunner:
        return Seq2SeqRunner(model, runner_options(self, model), self.start, self.language)

    def probe(self, model: PreTrainedModel) -> dict[str, Tensor]:
        return pad_inputs([[5, 6, 7]], self.pad_id) | {"decoder_input_ids": torch.tensor([[*self.start, 8, 9]])}

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        return self.runner_for(model).score(batch)

    def generate(self, model: PreTrainedModel, batch: Batch, scores: Scores) -> list[Generated]:
        return self.runner_for(model).generate(batch, scores)
