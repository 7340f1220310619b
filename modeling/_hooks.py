"""Whose hooks a model carries. A user's hook expects the tensors of the plain model."""

from typing import Any

_KNOWN = ("torch.", "transformers.", "peft.", "accelerate.", "modeling.", "running.")


def package_of(hook: Any) -> str:
    """The name of the module that defines it."""
    function = getattr(hook, "__wrapped__", hook)
    function = getattr(function, "func", function)  # That of a partial.
    return getattr(function, "__module__", None) or ""


def hooks_of(module: Any) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def has_a_users_hook(model: Any) -> bool:
    every = (hook for module in model.modules() for hooks in hooks_of(module) for hook in hooks.values())
    return any(not package_of(hook).startswith(_KNOWN) for hook in every)
