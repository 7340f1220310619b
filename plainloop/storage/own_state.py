"""What a checkpoint holds beside the model and the optimizers: the task's state for each rank, and the user's own."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten_with_path, tree_map_only, tree_map_with_path

from plainloop.console import say
from plainloop.errors import UserError, brief
from plainloop.models.weights import sharded_like

FOLDER = "state"
Parts = dict[str, Any]  # By name, things with `state_dict` and `load_state_dict`.


def sort_parts(accelerator: Accelerator, state: Parts) -> tuple[list[Any], Parts]:
    """The optimizers, and the other parts but the model. What was given to Accelerate to keep counts too."""
    parts = {name: part for name, part in state.items() if name != "model"}
    for kind, kept in (("scheduler", accelerator._schedulers), ("registered", accelerator._custom_objects)):
        for number, part in enumerate(kept):
            if not any(part is handed for handed in state.values()):
                parts[f"accelerate_{kind}_{number}"] = part
    optimizers, others = list(accelerator._optimizers), {}
    for name, part in parts.items():
        if not isinstance(part, torch.optim.Optimizer):
            others[name] = part
        elif part not in optimizers:
            optimizers.append(part)
    if "task" in others and not hasattr(others["task"], "state_dict"):
        del others["task"]
    for name, part in others.items():
        if not re.fullmatch(r"\w+", str(name)):
            raise UserError(f"state[{name!r}]: its name becomes a file's, so use only letters, digits and _.")
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise UserError(f"state[{name!r}] cannot be saved: it needs the methods state_dict and load_state_dict.")
    return optimizers, others


def check_storable(parts: Parts) -> None:
    """A checkpoint is read without running any code, which limits what it can hold."""
    for name, part in parts.items():
        without_tensors = tree_map_only(torch.Tensor, lambda _: None, part.state_dict())
        try:
            torch.save(without_tensors, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            kind = re.search(r"GLOBAL ([\w.]+)", str(error))
            raise UserError(
                f"state[{name!r}] cannot be saved ({kind[1] if kind else brief(error)}). A state_dict may hold "
                "tensors, numbers, texts, lists and dicts. Turn NumPy's values and other objects into those."
            ) from None


def collect(parts: Parts) -> dict[str, Any]:
    """What is to be stored. Every rank must call this if the task is among the parts, or if any is sharded."""
    check_storable(parts)
    others = {name: part.state_dict() for name, part in parts.items() if name != "task"}
    states = tree_map_only(DTensor, _on_the_main_host, others)
    if "task" in parts:
        whole = tree_map_only(DTensor, DTensor.full_tensor, parts["task"].state_dict())
        on_the_cpu = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), whole)
        states["task"] = gather_object([on_the_cpu])
    return states


def _on_the_main_host(share: DTensor) -> torch.Tensor | None:
    whole = share.full_tensor()
    return whole.cpu() if PartialState().is_main_process else None


def write(states: dict[str, Any], checkpoint: Path) -> None:
    for name, state in states.items():
        (checkpoint / FOLDER).mkdir(exist_ok=True)
        torch.save(state, checkpoint / FOLDER / f"{name}.pt")


def restore(accelerator: Accelerator, parts: Parts, checkpoint: Path) -> None:
    files = {file.stem: file for file in (checkpoint / FOLDER).glob("*.pt")}
    for name in sorted(parts.keys() - files.keys()):
        say(f"Note: {checkpoint} has no state for '{name}', so that starts afresh.")
    for name, file in files.items():
        if name not in parts:
            say(f"Note: {checkpoint} has a state for '{name}', which is not restored. Add it to train.py's `state`.")
            continue
        stored = torch.load(file, "cpu", weights_only=True, mmap=True)
        if name == "task":
            stored = _of_this_rank(accelerator, stored)
        parts[name].load_state_dict(_placed_like(parts[name].state_dict(), stored))


def _of_this_rank(accelerator: Accelerator, of_each_rank: list[Any]) -> Any:
    saved, now = len(of_each_rank), accelerator.num_processes
    if saved != now:
        say(f"Note: the task's state was saved on {saved} processes, not {now}. Rank r gets that of rank r % {saved}.")
    return of_each_rank[accelerator.process_index % saved]


def _placed_like(current: Any, stored: Any) -> Any:
    """Each stored tensor on the device of the one that it replaces, and sharded if that is."""
    tensors = {path: leaf for path, leaf in tree_flatten_with_path(current)[0] if torch.is_tensor(leaf)}

    def restore(path: Any, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        like = tensors.get(path, value)
        return sharded_like(like, value.to(like.device)).clone()  # Copied, so that the file can go.

    return tree_map_with_path(restore, stored)
