"""What made a run, beside its config and its data: the code, and the weights that it began with."""

from pathlib import Path
from typing import Any

from plainloop.config import Model
from plainloop.imports import GIVEN_PREFIX
from plainloop.models.origins import hash_model_file, location_of, moved_to, weight_files
from plainloop.source_code import Code, describe_code
from plainloop.tasks.base import Task

_DECIDE_NOTHING = ("plainloop/reports/", "plainloop/notebook/", "plainloop/console.py", "report.py", "benchmarks/")


def deciding_code(task: Task, loop: str) -> Code:
    """The script that was started, the `loop` module, all that the config names, and what those import."""
    config = task.config
    sources = [*config.data.train_sources, *config.data.eval_sources.values()]
    named = [config.task, *config.metric_names, config.eval.normalizer or "", *(source.map or "" for source in sources)]
    named += [*config.eval.tools, config.eval.respond or ""]
    maybe_code = [value for value in config.task_options.values() if isinstance(value, str)]
    modules = ["__main__", loop, type(task).__module__, *(value.rpartition(".")[0] for value in maybe_code)]
    code = describe_code(modules, named)
    code = {name: entry for name, entry in code.items() if not entry["file"].startswith(_DECIDE_NOTHING)}
    for name, digest in config.given.digests.items():
        code[name] = {"file": f"{name.removeprefix(GIVEN_PREFIX)}, which was passed as an object", "digest": digest}
    return code


def describe_weights(models: list[Model]) -> list[dict[str, Any]]:
    """For models that have been loaded, so that their files are at hand."""
    files = [pair for model in models for pair in weight_files(model)]
    return [
        {"model": m.name, "kwargs": location_of(m), "file": name, "hash": hash_model_file(m, name)} for m, name in files
    ]


def changed_weights(earlier: list[dict[str, Any]]) -> list[str]:
    return [f"the weights of '{entry['model']}' ({entry['file']})" for entry in earlier if not _is_unchanged(entry)]


def _is_unchanged(entry: dict[str, Any]) -> bool:
    """An adapter names its base by the whole path, which changes when the project moves."""
    candidates = [entry["model"]]
    if not Path(entry["model"]).is_dir():
        candidates += map(str, moved_to(entry["model"], near="."))
    return any(
        hash_model_file(Model(name, kwargs=entry["kwargs"]), entry["file"]) == entry["hash"] for name in candidates
    )
