"""Give names to the tasks, metrics and maps that a config holds as objects, so that it can be written and compared."""

import inspect
import re
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from plainloop.arguments import load_config, parse_arguments
from plainloop.config import Config, Given
from plainloop.evaluation.metric import Metric
from plainloop.imports import GIVEN_PREFIX, import_named


def name_objects(config: Config | dict[str, Any] | str | Path) -> tuple[Config, dict[str, Any]]:
    """The config with a name in place of each object, and by their names, the objects that no module defines."""
    if isinstance(config, str | Path):
        config = load_config(config)
    objects: dict[str, Any] = {}
    named = _named(config, objects)
    return parse_arguments([], named).config, objects


def _named(value: Any, objects: dict[str, Any]) -> Any:
    if isinstance(value, str) and value.startswith("__main__."):
        return _name_of(import_named(value, "fit", Given()), objects)
    if isinstance(value, Metric) or callable(value):
        return _name_of(value, objects)
    if is_dataclass(value):
        keys = fields(Config if isinstance(value, Config) else value)
        value = {key.name: getattr(value, key.name) for key in keys}
    if isinstance(value, dict):
        return {_named(key, objects): _named(part, objects) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_named(part, objects) for part in value]
    return str(value) if isinstance(value, Path) else value


def _name_of(value: Any, objects: dict[str, Any]) -> str:
    """One that a module of the user's defines keeps its own name, so that commands can find it too."""
    main, module = sys.modules["__main__"], inspect.getmodule(value)
    own = getattr(value, "__qualname__", "")
    if module and module is not main and getattr(module, own, None) is value:
        return f"{module.__name__}.{own}"
    for name, other in objects.items():
        if other is value:
            return name
    # A metric is logged under its name. A Metric or a lambda has none, and takes that of its variable.
    variables = [name for name, other in vars(main).items() if other is value]
    candidates = [getattr(value, "__name__", ""), *variables, "own"]
    first = name = GIVEN_PREFIX + next(name for name in candidates if re.fullmatch(r"[^\W_]\w*", name))
    while name in objects:
        name = f"{first}_{len(objects) + len(name) - len(first)}"
    objects[name] = value
    return name
