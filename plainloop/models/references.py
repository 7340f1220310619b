"""The model that a run compared itself with. A saved folder names it with no absolute path, and by its weights."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plainloop.config import Model
from plainloop.errors import UserError
from plainloop.models.origins import base_of, hash_weights, moved_to
from plainloop.models.settings import read_settings
from plainloop.privacy import without_folders


def describe_reference(options: Model, seed: int) -> dict[str, Any]:
    """How to load a model again as it is now."""
    name, path = options.name, Path(os.path.abspath(options.name))
    if path.is_dir():
        name = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
    return {
        "name": name,
        "hashes": hash_weights(options) if path.is_dir() else None,
        "kwargs": without_folders({key: value for key, value in options.kwargs.items() if key != "cache_dir"}),
        "add_tokens": options.add_tokens,
        "quantize": options.quantize,
        "seed": seed,
    }


def recorded_reference(options: Model, model_config: Any) -> tuple[Model, int] | None:
    """The reference that a saved model names, and the seed that it was loaded under."""
    if not (stored := read_settings(options).get("reference")):
        return None
    plain = {"revision", "subfolder", *model_config.to_diff_dict(), *model_config.attribute_map}
    kwargs = {key: value for key, value in stored["kwargs"].items() if key in plain and not key.startswith("_")}
    kwargs |= {key: value for key, value in options.kwargs.items() if key not in ("revision", "subfolder")}
    reference = Model(stored["name"], kwargs=kwargs, add_tokens=stored["add_tokens"], quantize=stored["quantize"])
    if not stored["hashes"]:
        return reference, stored["seed"]
    for folder in _places(stored["name"], options):
        found = replace(reference, name=str(folder))
        if folder.is_dir() and hash_weights(found) == stored["hashes"]:
            return found, stored["seed"]
    raise UserError(
        f"'{options.name}' was trained against the model in '{stored['name']}', which is gone or has changed. Put it "
        "back, or name a reference in task_options."
    )


def _places(name: str, saved: Model) -> Iterator[Path]:
    """Where it may be: near the saved folder, under its adapter, or where the run that holds the folder had it."""
    names, above = [name], Path(saved.name).absolute().parents
    if base := base_of(saved):
        names.append(base.name)
    for folder in above[:2]:
        with suppress(OSError, ValueError, LookupError):
            run = json.loads((folder / "run.json").read_bytes())
            names += [os.path.join(run["working_directory"], entry["model"]) for entry in run["weights"]]
    for own in dict.fromkeys(names):
        yield Path(own)
        yield from moved_to(os.path.join(os.sep, own), saved.name)
