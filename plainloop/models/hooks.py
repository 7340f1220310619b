"""Whose hooks a model carries. A user's hook expects the tensors of the plain model."""

import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from plainloop.source_code import PACKAGE, is_defined_in


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def users_hooks(model: nn.Module) -> list[Any]:
    return users_hooks_on(model.modules())


def users_hooks_on(modules: Iterable[nn.Module]) -> list[Any]:
    every = (hook for module in modules for hooks in hooks_of(module) for hook in hooks.values())
    return [hook for hook in every if not is_defined_in(hook, PACKAGE, *_library_folders())]


def remove_our_hooks(model: nn.Module) -> None:
    for module in model.modules():
        for hooks in hooks_of(module):
            for key in [key for key, hook in hooks.items() if is_defined_in(hook, PACKAGE)]:
                del hooks[key]


@cache
def _library_folders() -> list[Path]:
    specs = map(importlib.util.find_spec, ("torch", "transformers", "peft", "accelerate"))
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]
