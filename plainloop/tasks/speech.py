"""Speech to text with Whisper."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, PreTrainedModel
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from plainloop.batch import Example
from plainloop.config import Config
from plainloop.console import say
from plainloop.data.audio import find_clip, fit_clip, read_clip
from plainloop.data.fields import Fields, named_classes, simplify
from plainloop.errors import UserError, choices
from plainloop.models.held import held_processor
from plainloop.models.load import load_generation_config, load_part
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
            self.languages = languages = {token.strip("<|>"): number for token, number in settings.lang_to_id.items()}
            if (language := config.model.language or "") not in languages:
                raise UserError(f"model.language: unknown code '{language}'. Use {choices(language, languages, 200)}")
            saved_for = getattr(settings, "language", None)
            if isinstance(saved_for, str) and saved_for in languages and saved_for != language:
                say(f"Note: the model was saved for the language {saved_for}, and model.language is {language}.")
            self.start += [languages[language], settings.task_to_id["transcribe"]]
        self.start += [self.tokenizer.convert_tokens_to_ids("<|notimestamps|>")]

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.extractor.to_json_string()]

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
        if (language := self._language_of(fields)) is not None:
            example.prompt = [self.start[0], language, *self.start[2:]]
            example.inputs["decoder_ids"][1] = language
        return [example]

    def _language_of(self, fields: Fields) -> int | None:
        """The token of a row's own language, which it gives by name or by code. None: model.language serves."""
        if fields.get("language") is None:
            return None
        names = fields.class_names("language")
        name = simplify(str(named_classes(fields.value("language"), names)) if names else fields.text("language"))
        code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
        if self.multilingual and code in self.languages:
            return self.languages[code]
        if self.multilingual or code != "en":
            used = self.config.model.language if self.multilingual else "en"
            fields.note(
                f"the model does not know the language '{name[:30]}', so the row is taken as {used}. " + _BY_CODE
            )
        return None

    def encoder_inputs(self, examples: list[Example]) -> dict[str, Tensor]:
        rate = self.extractor.sampling_rate
        clips = [read_clip(example.inputs["audio"], rate) for example in examples]
        return {"input_features": self.extractor(clips, sampling_rate=rate, return_tensors="pt")["input_features"]}

    def probe(self, model: PreTrainedModel) -> dict[str, Tensor]:
        features = torch.zeros(1, self.extractor.feature_size, self.extractor.nb_max_frames)
        return {"input_features": features, "decoder_input_ids": torch.tensor([self.start])}

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        if self.multilingual:  # So that plain transformers starts the decoder as training did.
            settings: Any = model.generation_config
            settings.language, settings.task = self.config.model.language, "transcribe"
            settings.forced_decoder_ids = None
        super().save_parts(model, folder)
        self.extractor.save_pretrained(folder)
