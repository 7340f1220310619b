"""How an embedding model makes a vector of a text, as the files of sentence-transformers say."""

import json
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plainloop.config import RunConfig
from plainloop.console import say
from plainloop.errors import UserError
from plainloop.models.load import Tokenizer, position_limit
from plainloop.models.sentence_files import FORWARD, GENERAL, POOLING_FLAGS, TEXT, read_sentence_files

_FLAT_MESSAGES = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")  # Whatever their templates look like.
_MESSAGE_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


class SentenceSettings:
    """A model that has no such files gets what it would there."""

    def __init__(
        self, config: RunConfig, model_config: Any, tokenizer: Tokenizer, prompts: dict[str, str | None]
    ) -> None:
        """`prompts` are for `query` and `document`. One that is None is the model's own."""
        self.files, self.tokenizer = read_sentence_files(config), tokenizer
        name, general, pooling = config.model.name, self.files.general, self.files.pooling
        self.text = self.files.text if self.files.modules else _inferred_text_settings(model_config, tokenizer)
        self.message = self.text.get("modality_config", {}).get("message")  # If it is set, a text is a chat's turn.

        flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "mode_" in key and on]
        modes = pooling.get("pooling_mode") or [POOLING_FLAGS[flag] for flag in flags] or "mean"
        self.pooling = modes if isinstance(modes, str) else "+".join(modes)
        if not self.files.modules:
            is_decoder = (model_config.architectures or [""])[0].endswith("ForCausalLM")
            self.pooling = "lasttoken" if is_decoder and getattr(model_config, "is_causal", True) else "mean"
            say(f"Note: '{name}' does not say how it pools. As in sentence-transformers, that is by {self.pooling}.")
        if self.pooling not in POOLING_FLAGS.values():
            raise UserError(f"'{name}' pools by {self.pooling}. Add that in plainloop/models/sentences.py.")
        self.pools_prompt, self.normalizes = pooling.get("include_prompt", True), "Normalize" in self.files.modules
        self.width = general.get("truncate_dim")

        own = general.get("prompts", {})
        usual = own.get(general.get("default_prompt_name")) or ""
        document = next((own[name] for name in ("document", "passage", "corpus") if own.get(name)), usual)
        self.prompts = {"query": own.get("query") or usual, "document": document}
        self.prompts |= {kind: prompt for kind, prompt in prompts.items() if prompt is not None}

        processing = self.text.get("processing_kwargs") or {}
        self.tokenizing = processing.get("text", {}) | processing.get("common", {})
        self.templating = dict(processing.get("chat_template", {}))
        self.restores_suffix = self.templating.pop("restore_suffix", True)
        self.asked_length = config.model.max_length
        own_length = min(self.text.get("max_seq_length") or tokenizer.model_max_length, 10**9)
        self.max_length = self.asked_length or min(own_length, position_limit(model_config, tokenizer))

    def fingerprint(self) -> list[Any]:
        return [self.prompts, self.pools_prompt, self.text, self.max_length]

    def tokenize(self, text: str, kind: str) -> dict[str, Any]:
        """A text that is too long is cut, as it is there. `kind` is query or document."""
        prompt, tokenizer = self.prompts[kind], self.tokenizer
        limit = (
            self.templating.get("max_length") or self.tokenizing.get("max_length") or self.text.get(f"{kind}_length")
        )
        limit = min(limit or self.max_length, self.asked_length or 10**9)
        if self.text.get("do_lower_case"):
            prompt, text = prompt.lower(), text.lower()
        if self.message:
            ids = self._as_chat(prompt, text, kind, limit)
            return {"ids": ids, "pooled": [1] * len(ids)}
        how = {"add_special_tokens": self.tokenizing.get("add_special_tokens", True)}
        ids = tokenizer(prompt + text, truncation=True, max_length=limit, **how)["input_ids"]
        start = [] if self.pools_prompt or not prompt else tokenizer(prompt, **how)["input_ids"]
        skipped = len(start) - bool(start and start[-1] in tokenizer.all_special_ids)
        return {"ids": ids, "pooled": [int(position >= min(skipped, len(ids) - 1)) for position in range(len(ids))]}

    def _as_chat(self, prompt: str, text: str, kind: str, limit: int) -> list[int]:
        turns = {"system": prompt, "user": text} if prompt else {"user": text}
        options = {"task": kind} | self.templating
        return chat_ids(self.tokenizer, turns, self.message.get("format"), options, limit, self.restores_suffix)

    def pool(self, states: Tensor, pooled: Tensor) -> Tensor:
        """`pooled` is 1 for the tokens that count."""
        states, rows = states.float(), torch.arange(len(states), device=states.device)
        if self.pooling == "mean":
            vectors = (states * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True)
        elif self.pooling == "max":
            vectors = states.masked_fill(pooled[..., None] == 0, -torch.inf).amax(1)
        else:  # The first token, or the last.
            vectors = states[rows, (pooled if self.pooling == "cls" else pooled.cumsum(1)).argmax(1)]
        return (F.normalize(vectors) if self.normalizes else vectors)[:, : self.width]

    def save(self, folder: Path, width: int) -> None:
        kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if self.normalizes else {})
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(kinds.items())
        ]
        flags = {f"pooling_mode_{flag}": mode == self.pooling for flag, mode in POOLING_FLAGS.items()}
        prompts = self.files.general.get("prompts", {}) | self.prompts
        text = self.text | {"max_seq_length": self.max_length}
        for key in ("query_length", "document_length"):
            if self.asked_length and text.get(key):
                text[key] = min(text[key], self.asked_length)
        files = {
            "modules.json": modules,
            "1_Pooling/config.json": {"word_embedding_dimension": width, "include_prompt": self.pools_prompt} | flags,
            TEXT: text,
            GENERAL: self.files.general | {"prompts": prompts, "similarity_fn_name": "cosine"},
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def chat_ids(
    tokenizer: Tokenizer, turns: dict[str, str], form: str, options: dict[str, Any], limit: int, restores_suffix: bool
) -> list[int]:
    """`turns` has a text for each role. With `restores_suffix`, a cut chat still ends as the template ends it."""

    def render(turns: dict[str, str], **sizes: Any) -> list[int]:
        messages: list[Any] = [{"role": role, "content": text} for role, text in turns.items()]
        if form == "structured":
            messages = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in messages]
        how = options | {"padding": False, "truncation": False} | sizes
        return tokenizer.apply_chat_template(messages, return_dict=True, **how)["input_ids"]

    ids = render(turns, truncation=True, max_length=limit)
    if len(ids) < limit or not restores_suffix:
        return ids
    fillers = [render(dict.fromkeys(turns, filler))[::-1] for filler in ("0", "1 2 3 4")]
    suffix = list(commonprefix(fillers))[:limit][::-1]
    return ids[: len(ids) - len(suffix)] + suffix


def form_of_messages(model_config: Any, template: Any) -> str:
    has_parts = not isinstance(template, str) or any(sign in template for sign in _MESSAGE_PARTS)
    return "structured" if has_parts and model_config.model_type not in _FLAT_MESSAGES else "flat"


def _inferred_text_settings(model_config: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    """A tokenizer that has a chat template is taken to need it."""
    if not (template := tokenizer.chat_template):
        return {}
    modalities = {"text": FORWARD, "message": FORWARD | {"format": form_of_messages(model_config, template)}}
    return {"modality_config": modalities, "module_output_name": "token_embeddings"}
