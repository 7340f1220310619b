"""Any optimizer's state, stored by parameter name, so that it also fits after the groups were edited."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from plainloop.console import say
from plainloop.errors import UserError
from plainloop.models.weights import sharded_like
from plainloop.storage.shares import SharesReader
from plainloop.training.joined import Joined
from plainloop.training.optimizer import inner_optimizers


def _unwrapped(optimizer: Optimizer) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _kind(optimizer: Optimizer) -> str:
    inner = _unwrapped(optimizer)
    return inner.kind if isinstance(inner, Joined) else type(inner).__name__


def _is_flat(state: dict[str, Any]) -> bool:
    return {"state", "param_groups"} <= state.keys()


def _named_state(optimizer: Optimizer, names: dict[nn.Parameter, str]) -> dict[str, Any]:
    state = optimizer.state_dict()
    if not _is_flat(state):  # It has a layout of its own, and is stored as it is.
        return {"kind": _kind(optimizer), "nested": state, "state": {}, "param_groups": []}
    for stored, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        stored["param_names"] = [
            names.get(parameter, f"#{number}")
            for parameter, number in zip(group["params"], stored["params"], strict=True)
        ]
    return state | {"kind": _kind(optimizer)}


def check_shares(optimizer: Optimizer) -> None:
    if inner_optimizers(_unwrapped(optimizer)) or not _is_flat(optimizer.state_dict()):
        raise UserError("train.shard cannot save an optimizer that wraps others. List them in a task's `optimizers`.")


def save_shares(optimizer: Optimizer, names: dict[nn.Parameter, str], folder: Path) -> None:
    """The state of a sharded model's optimizer. Every rank must call this, and writes its own share."""
    check_shares(optimizer)
    state = _unwrapped(optimizer).state
    named = {f"{name}/{key}": value for p, name in names.items() for key, value in state.get(p, {}).items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save({key: value for key, value in named.items() if isinstance(value, DTensor)}, checkpoint_id=folder)
    except dcp.CheckpointException as error:  # It is no Exception.
        raise OSError(next(iter(error.failures.values()))[0]) from None


def save_optimizer(optimizer: Optimizer, names: dict[nn.Parameter, str], file: Path) -> None:
    """All that `save_shares` does not."""
    stored = _named_state(optimizer, names)
    stored["state"] = {
        number: {key: value for key, value in state.items() if not isinstance(value, DTensor)}
        for number, state in stored["state"].items()
    }
    # A wrapper's state_dict may leave these out. Tensors that are in both are written once.
    stored["inner"] = [inner.state_dict()["state"] for inner in inner_optimizers(_unwrapped(optimizer))]
    torch.save(stored, file)


def _fit_to_model(states: dict[str, dict[str, Any]], model: nn.Module, shares: Path) -> None:
    """Complete each parameter's state from the shares, if there are any. A rank reads only what it will hold."""
    parameters, wanted = dict(model.named_parameters()), {}
    for name in states.keys() & parameters.keys():
        for key, value in states[name].items():
            if torch.is_tensor(value):  # Copied, so that the file can go.
                is_per_weight = value.shape == parameters[name].shape
                states[name][key] = (sharded_like(parameters[name], value) if is_per_weight else value).clone()
    index = SharesReader(shares).read_metadata().state_dict_metadata if shares.exists() else {}
    for path, kind in index.items():
        name, _, key = path.rpartition("/")
        if name in states:
            like, size, dtype = parameters[name], kind.size, kind.properties.dtype  # type: ignore[union-attr]
            empty = torch.empty_like(like, dtype=dtype) if size == like.shape else torch.empty(size, dtype=dtype)
            wanted[path] = states[name][key] = empty
    if wanted:
        with warnings.catch_warnings(action="ignore"):
            dcp.load(wanted, storage_reader=SharesReader(shares), no_dist=True)


def load_optimizer(optimizer: Optimizer, model: nn.Module, names: dict[nn.Parameter, str], file: Path) -> None:
    """The stored state under today's settings: an edited rate or beta is not put back to what it was."""
    stored, wanted = torch.load(file, "cpu", weights_only=True, mmap=True), _named_state(optimizer, names)
    old_groups, groups = stored["param_groups"], wanted["param_groups"]
    if "kind" not in stored and [g["params"] for g in old_groups] == [g["params"] for g in groups]:  # Format 1.
        old_groups = [old | {"param_names": new["param_names"]} for old, new in zip(old_groups, groups, strict=True)]
        stored["kind"] = wanted["kind"] if "amsgrad" in groups[0] or "amsgrad" not in old_groups[0] else "AdamW"
    if stored.get("kind") != wanted["kind"]:
        say(f"Note: the optimizer is not the one in {file}, so its state starts afresh. The weights carry on.")
        return
    if "nested" in stored:
        _unwrapped(optimizer).load_state_dict(copy.deepcopy(stored["nested"]))
        return
    old_numbers = {name: n for old in old_groups for name, n in zip(old["param_names"], old["params"], strict=True)}
    numbers = {name: n for group in groups for name, n in zip(group["param_names"], group["params"], strict=True)}
    states = {name: stored["state"][old_numbers[name]] for name in numbers if old_numbers.get(name) in stored["state"]}
    _fit_to_model(states, model, file.with_suffix(""))
    wanted["state"] |= {numbers[name]: state for name, state in states.items()}
    for group in groups:
        for old in (old for old in old_groups if old["param_names"] == group["param_names"]):
            unedited = dict(old.get("as_made", {}).items() & group.get("as_made", {}).items())
            group |= {key: old[key] for key in old.keys() - {"params"} if key in unedited or key not in group}
        del group["param_names"]
    _unwrapped(optimizer).load_state_dict(wanted)
    for inner, state in zip(inner_optimizers(_unwrapped(optimizer)), stored.get("inner", []), strict=False):
        if not inner.state:
            inner.load_state_dict(inner.state_dict() | {"state": copy.deepcopy(state)})
