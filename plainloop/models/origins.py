"""What model.name points at: a whole model, an adapter and the model under it, or a checkpoint of either."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from plainloop.config import Model
from plainloop.errors import UserError, brief
from plainloop.hashes import hash_file

HUB_ARGUMENTS = ("revision", "subfolder", "trust_remote_code", "cache_dir", "local_files_only")
# Beside an adapter, the config of the model under it, with our labels and vocabulary size. Named config.json, it would
# make transformers look for that model's weights in the same folder.
BASE_CONFIG = "base_config.json"
BASE_HASHES = "base_weights_config.json"  # Of a base that is a local folder.


def find_file(options: Model, name: str) -> Path | None:
    """A file of the model, fetched if it is on the hub."""
    if not options.name:  # A task builds its own.
        return None
    if Path(options.name).is_dir():
        path = Path(options.name, options.kwargs.get("subfolder", ""), name)
        return path if path.is_file() else None
    return _find_on_hub(options.name, name, **location_of(options))


@cache
def _find_on_hub(model: str, name: str, **location: object) -> Path | None:
    from transformers.utils import cached_file  # Here, so that a report starts without it.

    try:
        found = cached_file(model, name, **location)
    except (OSError, ValueError):  # If the model itself is out of reach, loading it says so.
        return None
    return Path(found) if found else None


def location_of(options: Model) -> dict[str, object]:
    """Those of model.kwargs that say where the files are."""
    return {key: value for key, value in options.kwargs.items() if key in HUB_ARGUMENTS}


def is_checkpoint(options: Model) -> bool:
    return all(Path(options.name, name).is_file() for name in ("state.json", "model.safetensors"))


def described_by(options: Model) -> Model:
    """Where the config and the tokenizer are. A checkpoint of format 1 has none, and takes its run's."""
    folder = Path(options.name).absolute()
    if not is_checkpoint(options) or any(folder.glob("*_config.json")):
        return options
    for name in ("final", "best"):
        if (beside := folder.parent.parent / name).is_dir():
            return replace(options, name=str(beside))
    raise UserError(f"The checkpoint {options.name} has no config of its own. Resume its run, and use a newer one.")


def base_of(options: Model) -> Model | None:
    """The model that an adapter is for; None if this is a whole model."""
    options = described_by(options)
    if not (file := find_file(options, "adapter_config.json")):
        return None
    if Path(options.name, "config.json").exists() and any(Path(options.name).glob("model*.safetensors")):
        return None  # A whole model that carries an adapter, which transformers loads by itself.
    try:
        adapter = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{file} is damaged ({brief(error)}).") from None
    if not adapter.get("base_model_name_or_path"):
        raise UserError(f"{file} does not say which model it is for. Fill in its base_model_name_or_path.")
    kwargs = {key: value for key, value in options.kwargs.items() if key not in ("revision", "subfolder")}
    kwargs |= {"revision": adapter["revision"]} if adapter.get("revision") else {}
    base = replace(options, name=adapter["base_model_name_or_path"], kwargs=kwargs)
    hashes = find_file(options, BASE_HASHES)
    return find_again(base, json.loads(hashes.read_text()), options) if hashes else base


def find_again(model: Model, hashes: list[str | None], named_by: Model) -> Model:
    """A local model that a saved folder names. If the two have moved together, it is known by its weights."""
    if Path(model.name).is_dir():
        return model
    for folder in moved_to(model.name, named_by.name):
        if hash_weights(found := replace(model, name=str(folder))) == hashes:
            return found
    if Path(model.name).is_absolute():
        raise UserError(
            f"'{named_by.name}' needs the model that was in {model.name}, which is gone. Put it back, or write its new "
            "place where the folder's adapter_config.json or plainloop_config.json has the old one."
        )
    return model


def moved_to(old: str, near: str) -> Iterator[Path]:
    """The folders whose path ends as the old one did, and starts from a parent of `near` or the working directory."""
    parts = Path(old).parts[1:] if Path(old).is_absolute() else ()
    own = Path(near).absolute()
    for start in range(len(parts)):
        for root in dict.fromkeys([*own.parents, Path.cwd()]):
            folder = root.joinpath(*parts[start:])
            if folder != own and os.path.isdir(folder):
                yield folder


def weight_files(options: Model) -> list[tuple[Model, str]]:
    """The files that a model which has been loaded was made from, each with the folder or hub name that holds it."""
    base = base_of(options)
    names = ["adapter_config.json" if base else "config.json"]
    if (
        anchor := find_file(options, names[0])
        or find_file(options, "state.json")
        or find_file(options, "model.safetensors")
    ):
        weights = [*anchor.parent.glob("*.safetensors")] or [*anchor.parent.glob("*model*.bin")]
        names += sorted(file.name for file in weights)
    return [(options, name) for name in names if find_file(options, name)] + (weight_files(base) if base else [])


def hash_weights(options: Model) -> list[str | None]:
    return [hash_model_file(model, name) for model, name in weight_files(options) if not name.endswith(".json")]


def hash_settings(options: Model) -> list[str]:
    """Of the files that say how a model which has been loaded is used: its configs, its tokenizer and its template."""
    models = [described_by(options), *(model for model, _ in weight_files(options))]
    anchors = [find_file(model, name) for model in models for name in ("config.json", "adapter_config.json")]
    folders = dict.fromkeys(file.parent for file in anchors if file)
    patterns = ("*config*.json", "*.jinja", "modules.json", "[0-9]_*/config.json")
    return [hash_file(file) for folder in folders for pattern in patterns for file in sorted(folder.glob(pattern))]


def hash_model_file(options: Model, name: str) -> str | None:
    file = find_file(options, name)
    return _hash_once(file.resolve(), file.stat().st_size, file.stat().st_ctime_ns) if file else None


@cache
def _hash_once(file: Path, size: int, changed: int) -> str:
    return hash_file(file)
