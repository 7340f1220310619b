"""How an embedding model makes a vector of a text, as the files of sentence-transformers say."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plainloop.config import Model
from plainloop.console import say
from plainloop.errors import UserError, brief
from plainloop.models.load import Tokenizer
from plainloop.models.origins import base_of, find_file

_OLD_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "lasttoken": "lasttoken"}
_POOLING, _GENERAL, _TEXT = "1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"


class SentenceSettings:
    """A model that has no such files gets mean pooling, as it would there."""

    def __init__(self, options: Model, query_prompt: str | None = None, document_prompt: str | None = None) -> None:
        """A prompt that is None is the model's own."""
        self.options = options if find_file(options, "modules.json") else base_of(options) or options
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in self._read("modules.json") or []}
        if others := modules.keys() - {"Transformer", "Pooling", "Normalize"} or modules.get("Transformer"):
            raise UserError(f"'{options.name}' has more than a transformer, pooling and normalizing ({others}).")
        if not modules:
            say(f"Note: '{options.name}' does not say how it pools, so a text's vector is the mean of its tokens'.")
        pooling = self._read(f"{modules['Pooling']}/config.json") if "Pooling" in modules else {}
        flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "mode_" in key and on]
        modes = pooling.get("pooling_mode") or [_OLD_FLAGS.get(flag, flag) for flag in flags] or "mean"
        self.pooling = modes if isinstance(modes, str) else "+".join(modes)
        if self.pooling not in _OLD_FLAGS.values():
            raise UserError(f"'{options.name}' pools by {self.pooling}. Add that in plainloop/models/sentences.py.")
        self.pools_prompt, self.normalizes = pooling.get("include_prompt", True), "Normalize" in modules
        self.general, text = self._read(_GENERAL), self._read(_TEXT)
        self.max_length, self.lowers = text.get("max_seq_length"), text.get("do_lower_case", False)
        own = self.general.get("prompts", {})
        usual = own.get(self.general.get("default_prompt_name")) or ""
        document = next((own[name] for name in ("document", "passage", "corpus") if own.get(name)), usual)
        self.prompts = {
            "query": (own.get("query") or usual) if query_prompt is None else query_prompt,
            "document": document if document_prompt is None else document_prompt,
        }

    def _read(self, name: str) -> Any:
        try:
            return json.loads(file.read_bytes()) if (file := find_file(self.options, name)) else {}
        except ValueError as error:
            raise UserError(f"{file} is damaged ({brief(error)}).") from None

    def tokenize(self, tokenizer: Tokenizer, text: str, kind: str, max_length: int) -> dict[str, Any]:
        """A text that is too long is cut, as it is there. `kind` is query or document."""
        prompt = self.prompts[kind]
        whole = (prompt + text).lower() if self.lowers else prompt + text
        ids = tokenizer(whole, truncation=True, max_length=max_length)["input_ids"]
        start = [] if self.pools_prompt or not prompt else tokenizer(prompt)["input_ids"]
        skipped = len(start) - bool(start and start[-1] in tokenizer.all_special_ids)
        return {"ids": ids, "pooled": [int(position >= min(skipped, len(ids) - 1)) for position in range(len(ids))]}

    def pool(self, states: Tensor, pooled: Tensor) -> Tensor:
        """`pooled` is 1 for the tokens that count."""
        states, rows = states.float(), torch.arange(len(states), device=states.device)
        if self.pooling == "mean":
            vectors = (states * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True)
        elif self.pooling == "max":
            vectors = states.masked_fill(pooled[..., None] == 0, -torch.inf).amax(1)
        else:  # The first token, or the last.
            vectors = states[rows, (pooled if self.pooling == "cls" else pooled.cumsum(1)).argmax(1)]
        return F.normalize(vectors) if self.normalizes else vectors

    def save(self, folder: Path, width: int, max_length: int) -> None:
        kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if self.normalizes else {})
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(kinds.items())
        ]
        flags = {f"pooling_mode_{flag}": mode == self.pooling for flag, mode in _OLD_FLAGS.items()}
        prompts = self.general.get("prompts", {}) | self.prompts
        files = {
            "modules.json": modules,
            _POOLING: {"word_embedding_dimension": width, "include_prompt": self.pools_prompt} | flags,
            _TEXT: {"max_seq_length": max_length, "do_lower_case": self.lowers},
            _GENERAL: self.general | {"prompts": prompts, "similarity_fn_name": "cosine"},
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
