"""Imports that happen only on demand: optional packages, and the user's own code named in a config."""

import importlib
import os
import sys
from typing import Any

from errors import UserError, brief

NAMED_PACKAGES: set[str] = set()  # Those that a config named. They are the user's code, even if installed.


def require(package: str, purpose: str) -> Any:
    """Import an optional package, or say what to install."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UserError(f"{purpose} needs the package {package}. Install it with: pip install {package}") from None


def import_named(path: str, key: str) -> Any:
    """Import `my_module.my_name`, from this project or from the working directory."""
    module, _, name = path.rpartition(".")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    NAMED_PACKAGES.add(module.partition(".")[0])
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{key}: cannot import '{path}' ({brief(error)}). Write it as my_module.my_name.") from None
