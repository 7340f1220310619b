"""run.json: which run a folder holds. A command either continues that run or is refused."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from plainloop.config import Config, Given
from plainloop.data.encoder import known_columns
from plainloop.errors import UserError, brief
from plainloop.evaluation.metric import Metric, averaged, ratio
from plainloop.hashes import digest
from plainloop.imports import GIVEN_PREFIX
from plainloop.source_code import changed_code
from plainloop.startup.data import RunData
from plainloop.startup.summary import rows_in_train
from plainloop.storage.checkpoint_files import list_checkpoints
from plainloop.storage.files import FORMAT_VERSION, check_format
from plainloop.storage.old_formats import read_config, upgrade_run
from plainloop.storage.ownership import MODEL_FOLDERS, check_names
from plainloop.storage.provenance import changed_weights, deciding_code
from plainloop.tasks.base import Task

# These change how a run is carried out, or how far, but not which run it is. Data is compared by content.
FREE_KEYS = (
    *("output_dir", "threads", "fast_cpu_matmul", "trackers", "report"),
    *("model.lora.merge", "model.kwargs.attn_implementation", "model.kwargs.use_kernels"),
    *("data.train", "data.eval", "data.workers", "data.bad_rows"),
    *("train.epochs", "train.max_steps", "train.max_batch_tokens", "train.shard"),
    *("train.gradient_checkpointing", "train.compile", "train.log_every", "eval.every", "eval.max_batch_tokens"),
    *("eval.generate.every", "eval.keep_columns", "checkpoint.every", "checkpoint.keep", "checkpoint.patience"),
    *("checkpoint.dtype", "eval.concurrency", "eval.tool_seconds", "eval.shard"),
)
AFRESH = "To start afresh, choose another output_dir, or add --overwrite, which removes the earlier run's own files."


def describe_run(task: Task, data: RunData, loop: str) -> dict[str, Any]:
    config, train_set = data.config, data.train
    sets = {"data.train": train_set} if train_set else {}
    sets |= {f"data.eval.{name}": own for name, own in data.eval_sets.items()}
    sources = {key: own.source for key, own in sets.items()}
    sources |= {f"task_options.{option}": source for option, source in task.other_sources.items()}
    return {
        "format_version": FORMAT_VERSION,
        "total_steps": data.total_steps,
        "finished_step": None,
        "data": {key: source.fingerprint for key, source in sources.items()},
        "media": {key: own.summary.media for key, own in sets.items() if own.summary.media},
        "vocabulary": digest(task.tokenizer.get_vocab() if task.has_tokenizer else None),
        "chat_template": digest(getattr(task.tokenizer, "chat_template", None)),
        "known_columns": known_columns(task.roles, config),
        "used_columns": {name: own.summary.used for name, own in data.eval_sets.items()},
        "rows_in_train": {name: rows_in_train(own, train_set) for name, own in data.eval_sets.items() if train_set},
        "working_directory": os.getcwd(),
        "code": deciding_code(task, loop),
        "code_changes": [],  # Each time that it went on under other code: from which step, and the files.
        "weights": [],
        "files": {},  # Those that it wrote in best/, final/ and merged/.
        "checkpointed": False,
        "with_towers": config.earlier_run.get("with_towers", True),
        "earlier_defaults": config.earlier_run.get("earlier_defaults", {}),
        "best_by_loss": config.earlier_run.get("best_by_loss", False),  # Then that is what an unset key means.
        "best_by": data.best and data.best.name,
        "model_edits": config.given.model_edits,
        "lists_bad_rows": config.data.bad_rows == "skip",
        "model_class": getattr(task.model_class(config.model), "__name__", None),
        "from_python": [key for key, source in sources.items() if source.is_from_python],
        "python_metrics": _python_metrics(config.given),
        "new_head": _has_a_new_head(task),
        "rolls_out": hasattr(task, "rollout") and train_set is not None,
    }


def _has_a_new_head(task: Task) -> bool:
    if hasattr(task, "new_head"):
        return task.new_head
    head = getattr(task.model_class(task.config.model), "__name__", "").removeprefix("AutoModel")
    stored = getattr(task.model_config, "architectures", None) or []
    return head.endswith(("Classification", "QuestionAnswering")) and not any(name.endswith(head) for name in stored)


def _python_metrics(given: Given) -> dict[str, Any]:
    """A report in another process lacks these. Of those that are means, this is all that it needs to know."""
    facts = {}
    for name, value in given.objects.items():
        metric = value if isinstance(value, Metric) else averaged(value)
        if metric.score is ratio:
            facts[name.removeprefix(GIVEN_PREFIX)] = {
                "higher_is_better": metric.higher_is_better,
                "needs": metric.needs,
            }
    return facts


def describe_machine(device: torch.device, processes: int, precision: str) -> dict[str, str]:
    facts = {package: version(package) for package in ("torch", "transformers", "accelerate", "datasets")}
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"
    facts |= {
        "python": platform.python_version(),
        "hardware": f"{processes} x {hardware}, {torch.get_num_threads()} threads each",
    }
    commit = "unknown"
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        commit = subprocess.check_output(
            command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return facts | {"precision": "fp32" if precision == "no" else precision, "git commit": commit}


def read_run(folder: Path, even_if_damaged: bool = False) -> dict[str, Any] | None:
    """The folder's run.json, in today's format."""
    if not (file := folder / "run.json").exists():
        return None
    text = file.read_bytes()
    if b'"format_version"' not in text and not all(
        (folder / name).exists() for name in ("config.yaml", "metrics.jsonl")
    ):
        raise UserError(
            f"{folder} holds a run.json that is not a run's. The run needs that name: choose another output_dir."
        )
    try:
        stored = json.loads(text)
        check_format(stored, folder)
        if missing := {"total_steps", "finished_step", "data", "vocabulary", "chat_template"} - set(stored):
            raise KeyError(*missing)
        return upgrade_run(folder, stored)
    except (ValueError, LookupError, TypeError) as error:
        if not even_if_damaged:
            raise UserError(f"{file} is damaged ({brief(error)}). Restore it. {AFRESH}") from None
    sets = {f"data.eval.{path.name}": "" for path in folder.glob("predictions/*/")}
    return upgrade_run(folder, {"format_version": 1, "data": sets, "finished_step": None})


def check_folder(config: Config, run: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
    """Refuse a folder that this run cannot have. Returns the run.json that it holds, if any. Writes nothing."""
    folder = Path(config.output_dir)
    nearest = next(path for path in [folder.absolute(), *folder.absolute().parents] if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"output_dir: cannot write to {folder}, as {nearest} is not a writable folder. Choose another.")
    held = read_run(folder, even_if_damaged=overwrite)
    check_names(folder, run, held, config.report, bool(config.trackers))
    return held


def find_earlier_run(config: Config, run: dict[str, Any]) -> dict[str, Any] | None:
    """The run.json of the run that this one continues, if any. Refuses any other use of the folder. Writes nothing."""
    folder, earlier = Path(config.output_dir), check_folder(config, run, overwrite=False)
    results = [name for name in ("metrics.jsonl", "checkpoints", *MODEL_FOLDERS) if (folder / name).exists()]
    if not earlier or not results or earlier.get("being_removed"):  # An attempt that produced nothing counts as none.
        return None
    try:
        earlier_config = read_config(folder)
    except UserError as error:
        raise UserError(f"{folder / 'config.yaml'} is damaged: {error}\nRestore it. {AFRESH}") from None
    if changes := _changes(earlier_config, earlier, config, run) or changed_weights(earlier["weights"]):
        raise another_run(folder, changes)
    if is_complete(config, earlier, run):
        if files := changed_code(earlier["code"], run["code"]):
            raise UserError(
                f"{folder} holds a finished run, made by other code. What changed:\n  "
                + "\n  ".join(files)
                + f"\n{AFRESH}"
            )
    elif earlier["checkpointed"] and not list_checkpoints(folder):
        raise no_checkpoint(folder)
    return earlier


def is_complete(config: Config, earlier: dict[str, Any], run: dict[str, Any]) -> bool:
    """Whether an earlier start took all the steps that this one asks for."""
    if earlier["finished_step"] is None:
        return False
    if patience := earlier.get("stopped_by_patience"):
        return config.checkpoint.patience is not None and config.checkpoint.patience <= patience
    return run["total_steps"] == earlier["total_steps"]


def another_run(folder: Path, changes: list[str]) -> UserError:
    return UserError(f"{folder} holds another run. What changed:\n  " + "\n  ".join(changes) + f"\n{AFRESH}")


def no_checkpoint(folder: Path) -> UserError:
    return UserError(f"{folder} holds trained steps, but no whole checkpoint to go on from. Restore one. {AFRESH}")


def _changes(old_config: Config, old: dict[str, Any], new_config: Config, new: dict[str, Any]) -> list[str]:
    before, after = ({key: value for key, value in c.flat().items() if value != {}} for c in (old_config, new_config))
    # An option that only one side has came or went with a change of the task's code, which is judged by itself.
    for option in old_config.task_options.keys() ^ new_config.task_options.keys():
        before, after = (
            {k: v for k, v in side.items() if k.split(".")[:2] != ["task_options", option]} for side in (before, after)
        )
    changes = [
        f"{key}: {before.get(key)!r} -> {after.get(key)!r}"
        for key in before | after
        if before.get(key) != after.get(key) and not f"{key}.".startswith(tuple(f"{free}." for free in FREE_KEYS))
    ]
    changes += [
        f"{key}: other rows" for key in old["data"] | new["data"] if old["data"].get(key) != new["data"].get(key)
    ]
    changes += [
        f"{key}: other pictures or clips"
        for key, media in old.get("media", {}).items()
        if old["data"][key] == new["data"].get(key) and media != new["media"].get(key)
    ]
    changes += [f"the tokenizer's {key}" for key in ("vocabulary", "chat_template") if old[key] != new[key]]
    edits, old_edits = new["model_edits"], old.get("model_edits", new["model_edits"])
    if old_config.model.name == new_config.model.name:  # Otherwise it is another model altogether.
        changes += [f"the model's {key}" for key in old_edits | edits if old_edits.get(key) != edits.get(key)]
    if new["total_steps"] < old["total_steps"]:
        changes.append(
            f"train.epochs or train.max_steps: {old['total_steps']} -> {new['total_steps']} steps (a run can only grow)"
        )
    return changes
