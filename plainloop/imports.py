"""Imports that happen only on demand: optional packages, and the user's own code named in a config."""

import importlib
import os
import sys
from typing import Any

from plainloop.config import Given
from plainloop.errors import UserError, brief

GIVEN_PREFIX = "from_python."  # Of the names that a config has for objects.


def require(package: str, purpose: str) -> Any:
    """Import an optional package, or say what to install."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UserError(f"{purpose} needs the package {package}. Install it with: pip install {package}") from None


def import_named(path: str, key: str, given: Given) -> Any:
    """`my_module.my_name`, from this project or the working directory; or the object that `fit` got by that name."""
    if path in given.objects:
        return given.objects[path]
    if path.startswith(GIVEN_PREFIX):
        raise UserError(f"{key}: '{path}' was passed to fit() as an object, so only that process has it.")
    module, _, name = path.rpartition(".")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except AttributeError as error:
        raise UserError(f"{key}: cannot import '{path}' ({brief(error)}).") from None
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"{key}: cannot import '{path}' ({brief(error)}). Write it as my_module.my_name.") from None
