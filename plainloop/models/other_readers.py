"""Make a saved folder mean the same to transformers 4, vLLM and the converters of llama.cpp and Ollama.

transformers 5 has renamed keys that those read. Where one is missing, they take a default in silence. So the files get
both spellings, and they all name the same stop tokens.
"""

import copy
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer, PreTrainedConfig

from plainloop.config import Model
from plainloop.console import say
from plainloop.models.chat import Chat
from plainloop.models.older_keys import with_older_keys
from plainloop.models.origins import BASE_CONFIG, base_of, described_by, find_file
from plainloop.models.settings import FILE as SETTINGS
from plainloop.models.template import ASKED
from plainloop.privacy import without_credentials

_PREAMBLE = "{# Settings of the run that saved this model. #}"


def write_older_keys(folder: Path, config: PreTrainedConfig, tokenizer: Any, options: Model) -> None:
    for file in filter(Path.exists, [folder / "config.json", folder / BASE_CONFIG]):
        with editing(file) as stored:
            if both := with_older_keys(stored, config):
                stored.update(both)
            else:
                say(f"Note: transformers 4 has no keys for this model's settings, and may misread its {file.name}.")
    if tokenizer is not None:
        with editing(folder / "tokenizer_config.json") as stored:
            _add_older_tokenizer_keys(stored, tokenizer)
        _copy_sentencepiece(folder, tokenizer, options)


def write_chat_settings(folder: Path, config: PreTrainedConfig, chat: Chat, options: Model) -> None:
    """Readers stop at the tokenizer's EOS, or at config.json's, and they pass no arguments to the template."""
    _list_stops_in_config(folder, config)
    if not (file := folder / "chat_template.jinja").exists():
        return
    tokenizer = chat.tokenizer
    mark = re.escape(_PREAMBLE)
    template = re.sub(rf"(?s)^{mark}.*?{mark}\n", "", file.read_text(encoding="utf-8"))  # An earlier run's goes.
    defaults = without_credentials(options.chat_template_kwargs)
    defaults = json.loads(json.dumps(defaults, default=str))  # Only plain values read the same in Jinja.
    named = {key: value for key, value in defaults.items() if key.isidentifier()}
    preamble = [f"{{% set {key} = {key} if {key} is defined else {value!r} %}}" for key, value in named.items()]
    if chat.end_of_turn not in (None, tokenizer.eos_token):
        with editing(folder / "tokenizer_config.json") as stored:
            stored["eos_token"] = chat.end_of_turn
        with editing(folder / SETTINGS) as settings:  # Ours ends plain text, and is put back when we load the folder.
            settings["eos_token"] = tokenizer.eos_token
        if "eos_token" in template:
            preamble.append(f"{{% set eos_token = {tokenizer.eos_token!r} %}}")
    if preamble:
        template = "".join([_PREAMBLE, *preamble, _PREAMBLE, "\n", template])  # Jinja drops this newline.
        file.write_text(template, encoding="utf-8")
    if not isinstance(tokenizer.chat_template, dict):
        with editing(folder / "tokenizer_config.json") as stored:
            stored["chat_template"] = template


def _list_stops_in_config(folder: Path, config: PreTrainedConfig) -> None:
    if not (folder / "config.json").exists() or not (file := folder / "generation_config.json").exists():
        return
    stops = json.loads(file.read_text(encoding="utf-8")).get("eos_token_id")
    text_config = copy.copy(config.get_text_config(decoder=True))
    try:
        text_config.eos_token_id = stops
    except StrictDataclassError:  # This family takes only one, and the end of turn is listed last.
        stops = stops[-1]
    with editing(folder / "config.json") as stored:
        for section in (stored, stored.get("text_config") or {}):
            if "eos_token_id" in section:
                section["eos_token_id"] = stops


def agree_on_bos(folder: Path, chat: Chat) -> None:
    """llama.cpp and Ollama start every prompt with BOS if the tokenizer does, whatever the template writes."""
    if not chat.leading_ids or chat.prompt(ASKED)[:1] == chat.leading_ids:
        return
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.add_bos_token = False
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    with editing(folder / "tokenizer_config.json") as stored:
        stored["add_bos_token"] = False
    say(f"Note: the chat template writes no {tokenizer.bos_token}, so the exported tokenizer adds none either.")


@contextmanager
def editing(file: Path) -> Iterator[dict[str, Any]]:
    stored = json.loads(file.read_text(encoding="utf-8"))
    yield stored
    file.write_text(json.dumps(stored, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _add_older_tokenizer_keys(stored: dict[str, Any], tokenizer: Any) -> None:
    if stored.get("tokenizer_class") == "TokenizersBackend":
        stored["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stored.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping under this name.
        stored["additional_special_tokens"] = stored.pop("extra_special_tokens")
    if stored.get("model_specific_special_tokens") and not stored.get("additional_special_tokens"):
        stored["extra_special_tokens"] = stored["model_specific_special_tokens"]
    if not getattr(tokenizer, "is_fast", False):
        return
    # Older readers add these two as the keys say, or else as is usual for the family.
    marked, plain = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    stored["add_bos_token"] = marked != plain and marked[0] == tokenizer.bos_token_id
    stored["add_eos_token"] = marked != plain and marked[-1] == tokenizer.eos_token_id


def _copy_sentencepiece(folder: Path, tokenizer: Any, options: Model) -> None:
    """transformers 5 leaves this file out. Without it, converters take the tokenizer for another kind."""
    sources = filter(None, [described_by(options), base_of(options)])
    if file := next(filter(None, (find_file(source, "tokenizer.model") for source in sources)), None):
        shutil.copyfile(file, folder / "tokenizer.model")
        added = {
            token: number for token, number in tokenizer.get_added_vocab().items() if number >= tokenizer.vocab_size
        }
        (folder / "added_tokens.json").write_text(json.dumps(added, indent=2), encoding="utf-8")
