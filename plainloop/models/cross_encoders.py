"""How a reranker reads a pair and what it makes of its logit, as sentence-transformers' CrossEncoder has it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plainloop.config import RunConfig
from plainloop.errors import UserError
from plainloop.models.load import Tokenizer, position_limit
from plainloop.models.sentence_files import GENERAL, TEXT, read_json
from plainloop.models.sentences import chat_ids, form_of_messages

_LOGITS = {"method": "forward", "method_output_name": "logits"}
_SIGMOID = "torch.nn.modules.activation.Sigmoid"


class CrossEncoderSettings:
    def __init__(self, config: RunConfig, model_config: Any, tokenizer: Tokenizer) -> None:
        name, self.tokenizer = config.model.name, tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # CrossEncoder pads with it.
        general = read_json(config.model, GENERAL)
        general = general if general.get("model_type") == "CrossEncoder" else {}  # An embedding model's do not apply.
        text = read_json(config.model, TEXT) if general else {}
        self.prompt = general.get("prompts", {}).get(general.get("default_prompt_name")) or ""
        own_length = text.get("max_seq_length") or tokenizer.model_max_length
        self.max_length = config.model.max_length or min(own_length, position_limit(model_config, tokenizer))

        self.form = None  # Of the messages, if a pair goes into the chat template.
        if tokenizer.chat_template and (not text or "message" in text.get("modality_config", {})):
            self.form = form_of_messages(model_config, tokenizer.chat_template)
        pairs = ("a", "a"), ("a", "b"), ("b", "a")
        if self.form and len({str(self._as_chat("", query, passage, 10**6)) for query, passage in pairs}) < 3:
            raise UserError(
                f"The chat template of '{name}' does not write the roles `query` and `document`. Set "
                "model.chat_template to one that does."
            )

        in_the_config = getattr(model_config, "sentence_transformers", {}).get("activation_fn")
        oldest = getattr(model_config, "sbert_ce_default_activation_function", None)
        self.activation_name = general.get("activation_fn") or in_the_config or oldest or _SIGMOID
        if self.activation_name.rpartition(".")[2] not in ("Sigmoid", "Identity"):
            raise UserError(f"'{name}' ends in {self.activation_name}. Add it in plainloop/models/cross_encoders.py.")

    def tokenize(self, query: str, passage: str) -> dict[str, list[int]]:
        """A pair that is too long is cut, as it is there."""
        if self.form:
            return {"input_ids": self._as_chat(self.prompt, query, passage, self.max_length)}
        encoded = self.tokenizer(self.prompt + query, passage, truncation=True, max_length=self.max_length)
        return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}

    def _as_chat(self, prompt: str, query: str, passage: str, limit: int) -> list[int]:
        turns = ({"system": prompt} if prompt else {}) | {"query": query, "document": passage}
        return chat_ids(self.tokenizer, turns, str(self.form), {}, limit, restores_suffix=True)

    def activation(self, logits: Tensor) -> Tensor:
        return torch.sigmoid(logits) if self.activation_name.endswith("Sigmoid") else logits

    def save(self, folder: Path) -> None:
        prompts = {"prompts": {"query": self.prompt}, "default_prompt_name": "query"} if self.prompt else {}
        modalities = {"text": _LOGITS} | ({"message": _LOGITS | {"format": self.form}} if self.form else {})
        text = {"transformer_task": "sequence-classification", "max_seq_length": self.max_length}
        files = {
            "modules.json": [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}],
            TEXT: text | {"modality_config": modalities, "module_output_name": "scores"},
            GENERAL: {"model_type": "CrossEncoder", "activation_fn": self.activation_name} | prompts,
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
