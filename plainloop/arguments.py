"""A command line and YAML files to a Config."""

import ast
import inspect
import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import yaml

from plainloop.config import Config, Source
from plainloop.errors import HelpShown, UserError
from plainloop.privacy import masked
from plainloop.validation import alternatives, build, describe_type, section_in, type_of_key
from plainloop.yaml_files import Loader, read_yaml

_USAGE = """usage: accelerate launch train.py [--config FILE] [--check] [--overwrite] [--KEY VALUE ...]

  --config FILE
      A YAML file. Flags override it. Default: the demo.
  --check
      Check the config and the data, then stop.
  --overwrite
      Start afresh, removing the earlier run's own files."""


class Command(NamedTuple):
    config: Config
    check_only: bool
    overwrite: bool


def load_config(path: str | Path, *flags: str) -> Config:
    return parse_arguments(["--config", str(path), *flags]).config


def parse_arguments(arguments: list[str], base: dict[str, Any] | None = None, demo: Path | None = None) -> Command:
    """Flags override files, and files override `base`. `demo` is the file for a command that names no data or task."""
    files, flags, switches = _split(arguments)
    if switches & {"-h", "--help"}:
        print("\n".join([_USAGE, *_describe_keys(Config)]))
        raise HelpShown(0)
    if demo and not files and not any(key.startswith(("data.train", "data.eval", "task")) for key, _ in flags):
        files = [str(demo)]
    values: dict[str, Any] = {}
    for layer in [base or {}, *map(read_yaml, files)]:
        values = _merge(Config, values, layer)
    for key, text in flags:
        values = _set_flag(Config, values, key, text)
    return Command(build(Config, values), "--check" in switches, "--overwrite" in switches)


def _split(arguments: list[str]) -> tuple[list[str], list[tuple[str, str]], set[str]]:
    """The config files, each key with its text, and the switches."""
    files, flags, switches = [], [], set()
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, value = argument.partition("=")
        if argument in ("--check", "--overwrite", "--help", "-h"):
            switches.add(argument)
        elif not name.startswith("--"):
            raise UserError(f"'{masked(argument)[:100]}' follows no key. Write --KEY VALUE, with quotes around a list.")
        elif (text := value if has_value else next(remaining, None)) is None:
            raise UserError(f"{name} needs a value. --help lists every key.")
        elif name == "--config":
            files.append(text)
        else:
            flags.append((name.removeprefix("--"), text))
    return files, flags, switches


def _merge(kind: Any, old: Any, new: Any) -> Any:
    """A section takes keys one by one, also dotted ones. Any other value is replaced whole."""
    if not (section_in(kind) and isinstance(new, dict)):
        return new
    merged = dict(old) if isinstance(old, dict) else {}
    for key, value in new.items():
        name, _, rest = str(key).partition(".")
        inner = type_of_key(kind, name)
        if rest and not section_in(inner) and isinstance(merged.get(name), dict):
            value = merged[name] | {rest: value}
        elif rest:
            value = {rest: value}
        merged[name] = _merge(inner, merged.get(name), value)
    return merged


def _set_flag(kind: Any, old: Any, key: str, text: str) -> dict[str, Any]:
    """`old` with this dotted key set. A key that ends in + adds to a list."""
    values = dict(old) if isinstance(old, dict) else {}
    name, _, rest = key.removesuffix("+").partition(".")
    inner = type_of_key(kind, name)
    if rest:
        values[name] = _set_flag(inner, values.get(name), key.partition(".")[2], text)
    elif key.endswith("+"):
        values[name] = _listed(values.get(name)) + _listed(_read_flag(inner, text))
    else:
        values[name] = _merge(inner, values.get(name), _read_flag(inner, text))
    return values


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _read_flag(kind: Any, text: str) -> Any:
    """A flag's value is YAML, unless its key takes text and it looks like nothing else that the key takes."""
    allowed = set(alternatives(kind))
    if text == "null" and (kind is Any or NoneType in allowed):
        return None
    if allowed - {NoneType} == {str}:
        return text
    try:
        value = yaml.load(text, Loader)
    except yaml.YAMLError:
        return text
    if text.lstrip().startswith(("[", "{")):
        return value
    if isinstance(value, int | float) and str not in allowed:
        return int(text) if text.isdecimal() else value  # YAML would read 010 as 8.
    return text


def _describe_keys(section: Any, prefix: str = "") -> Iterator[str]:
    """From the text below each key in config.py."""
    statements = ast.parse(inspect.getsource(section)).body[0].body  # type: ignore[attr-defined]
    texts = {
        key.target.id: below.value.value  # type: ignore[union-attr, attr-defined]
        for key, below in pairwise(statements)
        if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    defaults = section()
    for own in fields(section):
        if not is_dataclass(own.type):
            default = json.dumps(getattr(defaults, own.name))
            yield f"  --{prefix}{own.name} ({describe_type(own.type)}; default {default})\n      {texts[own.name]}"
        if (inner := section_in(own.type)) not in (None, Source):
            yield from _describe_keys(inner, f"{prefix}{own.name}.")
