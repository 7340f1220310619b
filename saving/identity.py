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

from arguments import load_config
from config import Config
from errors import UserError, brief
from loading.rows import digest
from loading.sets import ExampleSet
from saving.checkpoints import list_checkpoints
from saving.files import FORMAT_VERSION, check_format
from tasks.base import Task

# These change how a run is carried out, or how far, but not which run it is. Data is compared by content.
FREE_KEYS = (
    *("output_dir", "threads", "trackers", "report", "model.lora.merge", "model.kwargs.attn_implementation"),
    *("data.train", "data.eval", "data.workers", "train.epochs", "train.max_steps", "train.max_batch_tokens"),
    *("train.gradient_checkpointing", "train.compile", "train.log_every", "eval.every", "eval.max_batch_tokens"),
    *("eval.generate.every", "checkpoint.every", "checkpoint.keep", "checkpoint.patience"),
)
AFRESH = "To start afresh, choose another output_dir or delete this one."


def describe_run(
    task: Task, train_set: ExampleSet | None, eval_sets: dict[str, ExampleSet], steps: int
) -> dict[str, Any]:
    data = {f"data.eval.{name}": data.source.fingerprint for name, data in eval_sets.items()}
    return {
        "format_version": FORMAT_VERSION,
        "total_steps": steps,
        "finished_step": None,
        "data": ({"data.train": train_set.source.fingerprint} if train_set else {}) | data,
        "vocabulary": digest(task.tokenizer.get_vocab()),
        "chat_template": digest(task.tokenizer.chat_template),
        "known_columns": task.known_columns(),
        "working_directory": os.getcwd(),
    }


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


def find_earlier_run(config: Config, run: dict[str, Any]) -> dict[str, Any] | None:
    """The run.json of the run that this one continues, if any. Refuses any other use of the folder. Writes nothing."""
    folder = Path(config.output_dir)
    nearest = next(path for path in [folder.absolute(), *folder.absolute().parents] if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"output_dir: cannot write to {folder}, as {nearest} is not a writable folder. Choose another.")
    results = [name for name in ("metrics.jsonl", "checkpoints", "best", "final", "merged") if (folder / name).exists()]
    if not (folder / "run.json").exists():
        if results or (folder / "config.yaml").exists():
            raise UserError(f"{folder} holds {(results or ['config.yaml'])[0]}, but no run.json to resume by. {AFRESH}")
        return None
    if not results:  # An attempt that produced nothing.
        return None
    try:
        earlier = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{folder / 'run.json'} is damaged ({brief(error)}). {AFRESH}") from None
    check_format(earlier, folder)
    if changes := _changes(load_config(folder / "config.yaml"), earlier, config, run):
        raise UserError(f"{folder} holds another run. What changed:\n  " + "\n  ".join(changes) + f"\n{AFRESH}")
    if (earlier["finished_step"] or 0) and run["total_steps"] > earlier["total_steps"] and not list_checkpoints(folder):
        raise UserError(f"{folder} holds a finished run, and no checkpoint to extend it from. {AFRESH}")
    return earlier


def _changes(old_config: Config, old: dict[str, Any], new_config: Config, new: dict[str, Any]) -> list[str]:
    before, after = ({key: value for key, value in c.flat().items() if value != {}} for c in (old_config, new_config))
    changes = [
        f"{key}: {before.get(key)!r} -> {after.get(key)!r}"
        for key in before | after
        if before.get(key) != after.get(key) and not f"{key}.".startswith(tuple(f"{free}." for free in FREE_KEYS))
    ]
    changes += [
        f"{key}: other rows" for key in old["data"] | new["data"] if old["data"].get(key) != new["data"].get(key)
    ]
    changes += [f"the tokenizer's {key}" for key in ("vocabulary", "chat_template") if old[key] != new[key]]
    if new["total_steps"] < old["total_steps"]:
        changes.append(
            f"train.epochs or train.max_steps: {old['total_steps']} -> {new['total_steps']} steps (a run can only grow)"
        )
    return changes
