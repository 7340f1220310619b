"""Names that an earlier release had, and where they lead now. Nothing here is needed to read or change the loop.

errors.py imports this file, and nearly every module leads to that. From then on, each in MOVED has its old names.
"""

import copy
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# For each module: the names that it had, each with the module that has it now, and its new name if that differs.
MOVED = {
    "benchmarks.peers": {"HALF": "benchmarks.peers:has_bf16()"},
    "console": {"show_evaluation": "metrics.results"},
    "eval_loop": {
        "distributed_concat": "gather",
        "distributed_concat_with_sizes": "gather",
        "gather_in_order": "gather",
        "my_batches": "running.windows",
    },
    "imports": {"moved": "_released"},
    "loading.conversations": {"read_pair": "loading.pairs"},
    "loading.sets": {"COLUMNS": "loading.cache"},
    "metrics.scoreboard": {"flat_name": "metrics.results"},
    "modeling.pretrained": {"add_lora": "modeling.lora", "without_lora_wrapper": "modeling.lora"},
    "reporting.page": {"number": "reporting.words"},
    "reporting.verdict": {"compare_runs": "reporting.ranking"},
    "reporting.words": {"headline": "reporting.headline"},
    "running.memory": {"BatchScorer": "eval_loop", "fit_train_budget": "running.memory_trial"},
    "running.modes": {
        "Objective": "train",
        "compile_layers": "running.compiling",
        "distribute": "_released",
        "load_model": "running.model_loading:load_prepared_model",
    },
    "running.processes": {"StopSignal": "running.stopping", "start_processes": "train"},
    "running.sharding": {
        "PATIENCE": "running.parallel",
        **dict.fromkeys(["all_have_failed", "gathered", "mapped_whole"], "_released"),
    },
    "tasks._language_model": {"TARGET_TENSORS": "runners.language_model", "reproduces": "modeling.probes"},
    "tasks.base": {"sum_by_example": "modeling.head"},
    "tasks.causal_lm": {"reproduces": "modeling.probes"},
    "tasks.classification": {"label_name": "tasks._labelled"},
    "tasks.token_classification": {"label_name": "tasks._labelled"},
    "train": {"distribute": "_released"},
}
# A task's methods that are now its runner's, where they take no model.
RUNNER_METHODS = ("encode_batch", "hidden_states", "logits", "prompt_inputs", "reduce", "start_padded", "states")


def moved(module: str, **places: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module."""

    def find(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        new_module, _, new_name = places[name].partition(":")
        value = getattr(importlib.import_module(new_module), new_name.removesuffix("()") or name)
        return value() if new_name.endswith("()") else value

    return find


def _add_old_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = moved(module.__name__, **MOVED[module.__name__])


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _add_old_names(module)
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in MOVED else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
for _name in MOVED.keys() & sys.modules.keys():  # Those whose own imports led here.
    _add_old_names(sys.modules[_name])


def _parallel() -> Any:
    return importlib.import_module("running.parallel")


def distribute(accelerator: Any, objective: Any, optimizer: Any) -> tuple[Any, Any]:
    return _parallel().parallel_of(objective.model).wrap(accelerator, objective, optimizer)


def gathered(model: Any) -> Any:
    return _parallel().parallel_of(model).gathered()


def mapped_whole(model: Any, folder: Any, with_frozen: bool = False) -> Any:
    return _parallel().parallel_of(model).whole(folder, with_frozen)


def all_have_failed(shards: Any) -> bool:
    if together := _parallel().all_meet_an_error(shards.accelerator):
        shards.recover()
    return together


def keep_overrides(task: Any, runner: Any) -> None:
    """Where a user's task overrides a method that has moved to the runner, the runner calls that."""

    def is_overridden(name: str) -> bool:
        owner = next((kind for kind in type(task).__mro__[::-1] if name in vars(kind)), None)
        is_ours = owner is not None and owner.__module__ == __name__
        return is_ours and getattr(getattr(task, name), "__func__", None) is not vars(owner)[name]

    def calling(name: str) -> Callable[..., Any]:
        known = 1 if name == "logits" else None  # The runner's also takes a batch, which an override does not.
        return lambda *arguments: getattr(task, name)(runner.model, *arguments[:known])

    for name in filter(is_overridden, RUNNER_METHODS):
        setattr(runner, name, calling(name))
    if is_overridden("find_fast_paths"):  # It writes what it finds into `self`.
        runner.find_fast_paths = lambda: task.fitted_to(runner.model).find_fast_paths(runner.model)


def _on_runner(task: Any, name: str, model: Any, *arguments: Any) -> Any:
    """The runner's own method, and not the override that `keep_overrides` gave it."""
    runner = task.runner_for(model)
    return getattr(type(runner), name)(runner, *arguments)


class _RunnerAttribute:
    """A task's attribute that is now its runner's. Until there is one, the task holds it."""

    def __init__(self, default: Any = None) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, task: Any, owner: type) -> Any:
        if task is None:
            return self.default
        held = vars(task).get(self.name, self.default)
        return getattr(getattr(task, "runner", None), self.name, held)

    def __set__(self, task: Any, value: Any) -> None:
        vars(getattr(task, "runner", None) or task)[self.name] = value


class OldBlocks:
    def make_mask(self: Any, mask_function: Any) -> Any:
        positions = self.positions.new_ones(int(self.positions.max()) + 1).cumsum(0) - 1
        return mask_function(positions[0], positions[0], positions[:, None], positions)[None, None]


class OldTask:
    @property
    def text_readers(self) -> dict[str, set[str]]:
        return vars(self).setdefault("_text_readers", {})


class OldLabelledTask:
    runs_alone = _RunnerAttribute(False)

    def logits(self, model: Any, inputs: Any) -> Any:
        return _on_runner(self, "logits", model, inputs)


class OldLanguageModelTask:
    head = _RunnerAttribute()
    decoder = _RunnerAttribute()
    packed = _RunnerAttribute(False)
    decodes_padded = _RunnerAttribute(False)
    router_weight = _RunnerAttribute()
    batches_up_to = _RunnerAttribute(float("inf"))

    def fitted_to(self: Any, model: Any) -> Any:
        """This task; or, for a second model, a copy of it whose attributes are those of that model's runner."""
        runner = self.runner_for(model)
        if runner is self.runner:
            return self
        twin = copy.copy(self)
        twin.runner = runner
        return twin

    def find_fast_paths(self, model: Any) -> None:
        _on_runner(self, "find_fast_paths", model)

    def hidden_states(self, model: Any, inputs: Any) -> Any:
        return _on_runner(self, "hidden_states", model, inputs)

    def states(self, model: Any, inputs: Any) -> Any:
        return _on_runner(self, "states", model, inputs)

    def reduce(self, model: Any, states: Any, batch: Any) -> Any:
        return _on_runner(self, "reduce", model, states, batch)

    def prompt_inputs(self, model: Any, batch: Any, scores: Any, rows: Any) -> Any:
        return _on_runner(self, "prompt_inputs", model, batch, scores, rows)

    def start_padded(self, model: Any, prompts: Any) -> Any:
        return _on_runner(self, "start_padded", model, prompts)

    def encode_batch(self, model: Any, inputs: Any) -> Any:
        return _on_runner(self, "encode_batch", model, inputs)


class OldRunFolder:
    """These were given the model alone. The optimizer is found through the accelerator."""

    def start(self: Any, model: Any) -> Any:
        return self.resume({"model": model, "task": self.task})

    def save_checkpoint(self: Any, model: Any, state: Any) -> None:
        self.save({"model": model, "task": self.task}, state)

    def saving_on_error(self: Any, model: Any, optimizer: Any) -> Any:
        return self.rescuing({"model": model, "optimizer": optimizer, "task": self.task})
