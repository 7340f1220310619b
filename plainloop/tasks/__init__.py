"""One small class per kind of model. `task: x` loads x.py from here, so a file that you do not need can be deleted."""

import importlib
import inspect
from pathlib import Path

from plainloop.config import Config, Given, RunConfig
from plainloop.errors import UserError, choices
from plainloop.imports import import_named
from plainloop.tasks.base import Task

__all__ = ["Task", "load_task", "load_task_class"]
_SHARED_CODE = {"__init__", "base", "calls", "labelled", "language_model", "plain", "questions", "saving"}


def load_task(config: Config) -> Task:
    """The task, with its tokenizer but not yet its model."""
    config = RunConfig.of(config)
    return load_task_class(config.task, config.given)(config)


def built_in_tasks() -> list[str]:
    return sorted({file.stem for file in Path(__file__).parent.glob("*.py")} - _SHARED_CODE)


def load_task_class(name: str, given: Given) -> type[Task]:
    if "." in name:
        return import_named(name, "task", given)
    if name not in built_in_tasks():
        raise UserError(
            f"task: unknown task '{name}'. Use my_module.MyTask or one of: {choices(name, built_in_tasks())}"
        )
    module = importlib.import_module(f"{__name__}.{name}")
    classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if issubclass(kind, Task)]
    return next(kind for kind in classes if inspect.getmodule(kind) is module)
