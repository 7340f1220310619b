"""Speech to text with Whisper."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, PreTrainedModel
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from plainloop.batch import Batch, Example
from plainloop.config import Config
from plainloop.console import say
from plainloop.data.audio import find_clip, fit_clip, read_clip
from plainloop.data.fields import Fields, named_classes, simplify
from plainloop.data.rows import RowSource
from plainloop.errors import UserError, choices
from plainloop.models.held import held_processor
from plainloop.models.load import load_generation_config, load_part, load_weights
from plainloop.models.spoken_language import language_chances, language_heard, spread_over
from plainloop.scores import Scores
from plainloop.tasks.seq2seq import Seq2Seq

_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")

_BY_CODE = "If it has another name there, give its code, such as zh, with a `map`"


class Speech(Seq2Seq):
    auto_class = AutoModelForSpeechSeq2Seq
    roles = ("audio", "text", "references", "offset", "duration", "language")
    answer_role = "text"
    usual_metrics = ("wer",)
    lora_task = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        if self.model_config.model_type != "whisper":
            raise UserError(f"task: speech needs a Whisper model, and '{config.model.name}' is not one.")
        held = getattr(held_processor(config.given), "feature_extractor", None)
        self.extractor = load_part(AutoFeatureExtractor, config.model, held)
        settings: Any = load_generation_config(config)
        self.multilingual = getattr(settings, "is_multilingual", False)
        if self.multilingual:
            self.languages = {token.strip("<|>"): number for token, number in settings.lang_to_id.items()}
            saved_for = _code(settings.language) if isinstance(getattr(settings, "language", None), str) else None
            self.language_code = config.model.language or saved_for  # Of the rows that name none.
            if self.language_code and self.language_code not in self.languages:
                known = choices(self.language_code, self.languages, 200)
                raise UserError(f"model.language: unknown code '{self.language_code}'. Use {known}")
            if saved_for and saved_for != self.language_code:
                say(f"Note: the model was saved for the language {saved_for}, and is now given {self.language_code}.")
            stand_in = next(iter(self.languages))  # Each row then gets its own.
            self.start += [self.languages[self.language_code or stand_in], settings.task_to_id["transcribe"]]
        self.start += [self.tokenizer.convert_tokens_to_ids("<|notimestamps|>")]

    def study(self, sources: list[RowSource]) -> None:
        """With no language given, it comes from the audio."""
        if not self.multilingual or self.language_code or self.config.predicts:
            return
        clips, named = [], set()
        for row in (row for source in sources for row in spread_over(source)):
            fields = Fields(row, self.config.data.columns, training=False)
            with suppress(UserError):  # Encoding names a bad row.
                if (code := self._language_of(fields)) is None:
                    clips.append(read_clip(find_clip(fields), self.extractor.sampling_rate))
                named.add(code)
        if clips:
            model = self.config.given.model
            if model is None:
                model = load_weights(self.auto_class, self.config.model, dtype=torch.float32)
            self.language_code = language_heard(model, self.extractor, clips, self.languages)
        elif len(named) == 1:
            [self.language_code] = named
        if self.language_code:
            self.start[1] = self.languages[self.language_code]

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.extractor.to_json_string(), self.multilingual and self.language_code]

    def encode(self, fields: Fields) -> list[Example]:
        clip = find_clip(fields)
        _, too_long = fit_clip(read_clip(clip, self.extractor.sampling_rate), self.extractor)
        reference = fields.text("text") if fields.has_target("text") else None
        if reference is not None and _TIMESTAMP.search(reference):
            fields.note("timestamps are removed from the text, as the model is trained to write none")
            reference = " ".join(_TIMESTAMP.sub(" ", reference).split())
        target = []
        if reference is not None:  # Whisper writes a space before its first word.
            text = " " + reference.strip() if reference.strip() else ""
            target = [*self.tokenizer(text, add_special_tokens=False)["input_ids"], self.tokenizer.eos_token_id]
        example = self.example({"audio": clip}, self.model_config.max_source_positions, target, reference, too_long)
        if code := self._language_of(fields):
            self._set_language(example, self.languages[code])
        elif self.multilingual and not self.language_code:
            if not fields.predicts:
                raise UserError("the row names no language that the model knows. Give it one, or set model.language.")
            example.inputs["has_no_language"] = True
        return [example]

    def _set_language(self, example: Example, token: int) -> None:
        example.prompt = [self.start[0], token, *self.start[2:]]
        example.inputs["decoder_ids"][1] = token

    def _language_of(self, fields: Fields) -> str | None:
        """The code of a row's own language, which it gives by name or by code. None: the run's serves."""
        if fields.get("language") is None:
            return None
        names = fields.class_names("language")
        name = simplify(str(named_classes(fields.value("language"), names)) if names else fields.text("language"))
        code = _code(name)
        if self.multilingual and code in self.languages:
            return code
        if self.multilingual or code != "en":
            used = self.language_code or "the one that is heard" if self.multilingual else "en"
            fields.note(
                f"the model does not know the language '{name[:30]}', so the row is taken as {used}. " + _BY_CODE
            )
        return None

    def encoder_inputs(self, examples: list[Example]) -> dict[str, Tensor]:
        rate = self.extractor.sampling_rate
        clips = [read_clip(example.inputs["audio"], rate) for example in examples]
        return {"input_features": self.extractor(clips, sampling_rate=rate, return_tensors="pt")["input_features"]}

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        if any("has_no_language" in example.inputs for example in batch.examples):  # Only in predict.py.
            heard = language_chances(model, batch["input_features"], self.languages).argmax(1).tolist()
            for example, ids, index in zip(batch.examples, batch["decoder_input_ids"], heard, strict=True):
                if "has_no_language" in example.inputs:
                    ids[1] = token = list(self.languages.values())[index]
                    self._set_language(example, token)
        return super().score(model, batch)

    def probe(self, model: PreTrainedModel) -> dict[str, Tensor]:
        features = torch.zeros(1, self.extractor.feature_size, self.extractor.nb_max_frames)
        return {"input_features": features, "decoder_input_ids": torch.tensor([self.start])}

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        if self.multilingual:  # So that plain transformers starts the decoder as training did.
            settings: Any = model.generation_config
            settings.language, settings.task = self.language_code, "transcribe"
            settings.forced_decoder_ids = None
        super().save_parts(model, folder)
        self.extractor.save_pretrained(folder)


def _code(language: str) -> str:
    name = language.strip("<|>").lower()
    return TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
