"""YAML as people type it: 1e-4 is a number, a date stays text, and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any

import yaml

from plainloop.errors import UserError, brief

_EXPONENT = "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_]*\.?[\d_]+\.?[eE][-+]?\d+$"), "-+.0123456789"


class Loader(yaml.SafeLoader):
    pass


class Dumper(yaml.SafeDumper):
    def represent_str(self, text: str) -> yaml.ScalarNode:
        """Only double quotes keep every kind of line break."""
        style = None if text.replace("\n", "").isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


Loader.add_implicit_resolver(*_EXPONENT)
Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
Dumper.add_implicit_resolver(*_EXPONENT)
Dumper.add_representer(str, Dumper.represent_str)


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        text = Path(path).read_text(encoding="utf-8")
        root = yaml.compose(text)
        values = yaml.load(text, Loader)
    except UnicodeError:
        raise UserError(f"{path}: the encoding is not UTF-8. Save the config as UTF-8.") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a credential.
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UserError(f"{path}{place}: cannot read the config: {error.problem}.") from None
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{path}: cannot read the config: {brief(error)}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}: it holds no keys. configs/ has examples.")
    _refuse_repeated_keys(root, path)
    return values


def _refuse_repeated_keys(root: yaml.MappingNode, path: str | Path) -> None:
    """YAML would let the second replace the first in silence."""
    mappings = [root]
    for mapping in mappings:
        seen = []
        for key, value in mapping.value:
            if key.value in seen:
                raise UserError(f"{path}, line {key.start_mark.line + 1}: '{key.value}' is set twice. Keep one.")
            seen.append(key.value)
            if isinstance(value, yaml.MappingNode) and value not in mappings:
                mappings.append(value)
