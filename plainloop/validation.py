"""Plain values to the dataclasses of a config or of a task's Options. A mistake gets one line."""

import json
import re
from dataclasses import MISSING, asdict, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from plainloop.console import printable
from plainloop.errors import UserError, choices
from plainloop.privacy import without_credentials

_type_hints = cache(get_type_hints)


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def section_in(kind: Any) -> Any:
    """The dataclass that this type allows, if any."""
    return next(filter(is_dataclass, alternatives(kind)), None)


def type_of_key(kind: Any, name: str) -> Any:
    """Of a key in a section or a mapping. None if there is no such key."""
    if section := section_in(kind):
        return _type_hints(section).get(name)
    for one in alternatives(kind):
        if get_origin(one) is dict:
            return get_args(one)[1]
    return Any if kind in (Any, dict) else None


def build(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as the type `kind`. `key` names it in a message."""
    built = _with_sections(kind, value, key)
    if section_in(kind) and is_dataclass(built):
        return built
    if is_dataclass(kind):
        raise UserError(f"{key} takes keys of its own, indented below it. Add some, or remove it.")
    if value is None and kind is not Any and NoneType not in alternatives(kind):
        raise UserError(f"{key} is empty. Give it a value, or remove it to get the default.")
    try:
        result = _adapter(kind).validate_python(built)
    except ValidationError:
        raise _wrong_type(kind, value, key) from None
    if _count_booleans(result) < _count_booleans(built):  # pydantic would take YAML's `no` for 0.
        raise _wrong_type(kind, value, key)
    return result


def as_written(options: Any) -> dict[str, Any]:
    """A task's Options as the plain values that `build` makes them from."""
    if options is None:
        return {}
    text = json.dumps(asdict(options), default=lambda value: value.name if isinstance(value, Enum) else str(value))
    return json.loads(text)


def _with_sections(kind: Any, value: Any, key: str) -> Any:
    """`value`, with a dataclass in place of each mapping that stands for one."""
    if isinstance(value, dict) and section_in(kind):
        return _build_section(section_in(kind), value, key)
    if isinstance(value, dict):
        return {name: _with_sections(type_of_key(kind, name), part, f"{key}.{name}") for name, part in value.items()}
    for one in alternatives(kind):
        if isinstance(value, list) and get_origin(one) is list:
            return [_with_sections(get_args(one)[0], part, key) for part in value]
        if isinstance(value, str) and isinstance(one, type) and issubclass(one, Enum):
            return one.__members__.get(value, value)
    return value


def _build_section(section: Any, values: dict[str, Any], key: str) -> Any:
    prefix = f"{key}." if key else ""
    known = {own.name: own for own in fields(section)}
    for name in values:
        if name not in known:
            raise UserError(f"Unknown key '{prefix}{name}'. The keys here are: {choices(str(name), known)}")
    for name, own in known.items():
        if values.get(name) is None and own.default is own.default_factory is MISSING:
            raise UserError(f"This config needs {prefix}{name}. Give it a value.")
    return section(**{name: build(type_of_key(section, name), value, prefix + name) for name, value in values.items()})


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))


def _count_booleans(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return sum(map(_count_booleans, value))
    return isinstance(value, bool)


def describe_type(kind: Any) -> str:
    return re.sub(r"\w+\.|<class '|'>", "", str(kind)).replace("None", "null")


def _wrong_type(kind: Any, value: Any, key: str) -> UserError:
    wanted = describe_type(kind)
    shown = without_credentials({(name := key.rpartition(".")[2]): value}).get(name, "a credential")
    message = f"{key} takes {wanted}, but got {printable(str(shown)[:100])}."
    if "list" in wanted:
        message += " Write a list as [a, b]."
    if "str" in wanted:
        message += " Quote text such as 'no' or '2024'."
    return UserError(message)
