"""Read the files of sentence-transformers. Each key that decides a vector is one that we follow, or is refused."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plainloop.config import Model, RunConfig
from plainloop.errors import UserError, brief
from plainloop.models.origins import base_of, find_file

GENERAL, TEXT = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "lasttoken": "lasttoken"}
_OLDER_FAMILIES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
_ANY: Any = object()
_TOKENIZING = {"max_length": _ANY, "add_special_tokens": _ANY, "truncation": (True, "longest_first", "only_first")}
_TOKENIZING |= {"padding": (True, "longest", "max_length"), "pad_to_multiple_of": _ANY, "return_tensors": ("pt",)}
# For each key, the values that we follow. An unlisted key may only be empty.
_OF_TEXT = {
    **dict.fromkeys(("max_seq_length", "query_length", "document_length", "do_lower_case", "unpad_inputs"), _ANY),
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "modality_config": {
        "text": (FORWARD,),
        "message": (FORWARD | {"format": "flat"}, FORWARD | {"format": "structured"}, FORWARD),
    },
    "processing_kwargs": {"text": _TOKENIZING, "common": _TOKENIZING, "chat_template": _ANY},
}
_OF_GENERAL = dict.fromkeys(("__version__", "prompts", "default_prompt_name", "truncate_dim"), _ANY)
_OF_GENERAL |= {"model_type": ("SentenceTransformer",), "similarity_fn_name": ("cosine", "dot", "dot_product")}
_OF_POOLING = dict.fromkeys(("embedding_dimension", "word_embedding_dimension", "include_prompt"), _ANY)
_OF_POOLING |= dict.fromkeys(["pooling_mode", *(f"pooling_mode_{flag}" for flag in POOLING_FLAGS)], _ANY)
_OF_NORMALIZE = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))


@dataclass(frozen=True)
class SentenceFiles:
    modules: dict[str, str]  # The folder of each kind. Empty for a model that has no such files.
    general: dict[str, Any]
    text: dict[str, Any]
    pooling: dict[str, Any]


def read_sentence_files(config: RunConfig) -> SentenceFiles:
    model, name = _where(config), config.model.name
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read_json(model, "modules.json") or []}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"} or modules.get("Transformer"):
        raise UserError(f"'{name}' has more than a transformer, pooling and normalizing ({others}).")
    if not modules:
        return SentenceFiles({}, {}, {}, {})

    def checked(file: str, known: dict[str, Any]) -> dict[str, Any]:
        _refuse_others(values := read_json(model, file), known, f"'{name}', {file}: ")
        return values

    text_files = [TEXT, *(f"sentence_{family}_config.json" for family in _OLDER_FAMILIES)]
    text = next(filter(None, (checked(file, _OF_TEXT) for file in text_files)), {})
    pooling = checked(f"{modules['Pooling']}/config.json", _OF_POOLING) if "Pooling" in modules else {}
    if "Normalize" in modules:
        checked(f"{modules['Normalize']}/config.json", _OF_NORMALIZE)
    return SentenceFiles(modules, checked(GENERAL, _OF_GENERAL), text, pooling)


def _where(config: RunConfig) -> Model:
    """A run from an earlier release goes on as it began, which its checkpoints say."""
    if config.earlier_run.get("earlier_defaults"):
        for file in sorted(Path(config.output_dir).glob("checkpoints/step-*/modules.json"), reverse=True):
            return Model(str(file.parent))
    return config.model if find_file(config.model, "modules.json") else base_of(config.model) or config.model


def read_json(model: Model, name: str) -> Any:
    try:
        return json.loads(file.read_bytes()) if (file := find_file(model, name)) else {}
    except ValueError as error:
        raise UserError(f"{file} is damaged ({brief(error)}).") from None


def _refuse_others(values: dict[str, Any], known: dict[str, Any], where: str) -> None:
    for key, value in values.items():
        allowed = known.get(key, (False, {}, []))
        if isinstance(allowed, dict) and isinstance(value, dict):
            _refuse_others(value, allowed, f"{where}{key}.")
        elif value is not None and allowed is not _ANY and value not in allowed:
            raise UserError(
                f"{where}{key} is {value!r}, which we do not follow, so our vectors would not be those of "
                "sentence-transformers. Remove it from a copy of the model, or add it in plainloop/models/sentences.py."
            )
