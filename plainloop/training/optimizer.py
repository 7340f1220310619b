"""The optimizer, and the learning rate as a plain function of the step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from plainloop.config import Train
from plainloop.console import say
from plainloop.errors import UserError


def make_optimizer(model: nn.Module, options: Train) -> torch.optim.Optimizer:
    """For another optimizer, change the last line; checkpoints follow. A group may have an "lr" of its own."""
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    # Biases and the weights of every kind of norm are vectors. T5's position bias is a table, known by its name.
    decays = {name: parameter.ndim > 1 and "bias" not in name and "norm" not in name for name, parameter in trained}
    groups = [
        {"params": [parameter for name, parameter in trained if decays[name]], "weight_decay": options.weight_decay},
        {"params": [parameter for name, parameter in trained if not decays[name]], "weight_decay": 0.0},
    ]
    on_apple = any(parameter.device.type == "mps" for _, parameter in trained)  # Its fused step ignores an overflow.
    return torch.optim.AdamW(groups, lr=options.lr, fused=not on_apple)


def note_peak_rates(optimizer: Optimizer, model: nn.Module, peak_lr_of: Callable[[str], float | None]) -> None:
    """Split the groups by the rates that the task gives, and note each group's rate, which the schedule scales."""
    rates = {parameter: peak_lr_of(name) for name, parameter in model.named_parameters()}
    inner = inner_optimizers(optimizer)
    for own in inner or [optimizer]:
        own.param_groups[:] = [part for group in own.param_groups for part in _split_by_rate(group, rates)]
    if inner:
        optimizer.param_groups[:] = [group for own in inner for group in own.param_groups]


def _split_by_rate(group: dict[str, Any], rates: dict[nn.Parameter, float | None]) -> list[dict[str, Any]]:
    by_rate: dict[float, list[Any]] = {} if group["params"] else {group["lr"]: []}
    for parameter in group["params"]:
        own = rates.get(parameter)
        by_rate.setdefault(group["lr"] if own is None else own, []).append(parameter)
    parts = [group, *(dict(group) for _ in list(by_rate)[1:])]  # Others may hold the group, so it stays one of them.
    for part, (rate, parameters) in zip(parts, by_rate.items(), strict=True):
        part.update(params=parameters, lr=rate, peak_lr=rate)
        # A resumed run tells by this which settings were edited, and which the optimizer moved.
        part["as_made"] = {key: repr(value) for key, value in part.items() if key != "params"}
    return parts


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that a wrapper steps. Loading a state gives them new groups, so the wrapper's own may be stale copies."""
    held = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")]
    found = [value for value in tree_leaves(held) if isinstance(value, Optimizer)]
    return [leaf for own in dict.fromkeys(found) for leaf in inner_optimizers(own) or [own]]


def set_rates(optimizer: Optimizer, lr: float, options: Train) -> None:
    """`lr` is where the schedule has brought train.lr. A group with a rate of its own gets the same share of that."""
    groups = [group for own in (optimizer, *inner_optimizers(optimizer)) for group in own.param_groups]
    rates_differ = len({group["lr"] for group in groups}) > 1
    for group in groups:
        peak = group.setdefault("peak_lr", group["lr"] if rates_differ else options.lr)
        if peak and not options.lr:
            raise UserError("Every group's rate follows train.lr, so that cannot be 0. Freeze the other weights.")
        group["lr"] = lr if peak == options.lr else peak * lr / options.lr


def note_untrained(objective: nn.Module, total: torch.Tensor) -> None:
    """A parameter that lives on the task, and not in the model, gets gradients but never an update."""
    if not total.requires_grad:
        raise UserError("The loss carries no gradient. Is every weight frozen, or was it detached in `score`?")
    own = {*objective.parameters(), *getattr(objective, "gathered_parameters", ())}
    if outside := _parameters_behind(total) - own:
        say(
            f"Note: the loss uses {len(outside)} parameters outside the model, which are neither trained nor saved. "
            "To train them, attach them to the model in `load_model`; otherwise freeze them."
        )


def _parameters_behind(value: torch.Tensor) -> set[torch.nn.Parameter]:
    pending: list[Any] = [value.grad_fn]
    nodes = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    leaves = [getattr(node, "variable", None) for node in nodes]
    return {leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}


def learning_rate(options: Train, step: int, total_steps: int) -> float:
    """For steps counted from 1. Neither the first nor the last step is wasted on a rate of zero."""
    warmup = math.ceil(options.warmup * total_steps if options.warmup < 1 else options.warmup)
    if step <= warmup:
        return options.lr * step / warmup
    done = (step - warmup - 1) / (total_steps - warmup)
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
    shares["wsd"] = min(1, 5 * (1 - done))
    return options.lr * shares[options.schedule]
